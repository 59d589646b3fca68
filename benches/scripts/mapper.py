"""The usual Hadoop Streaming mapper for word count."""

import sys

for line in sys.stdin.buffer:
    sys.stdout.buffer.write(b"".join([word + b"\t1\n" for word in line.split()]))
