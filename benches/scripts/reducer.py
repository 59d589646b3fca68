"""The usual Hadoop Streaming reducer for word count."""

import sys
from itertools import groupby
from operator import itemgetter

for word, pairs in groupby((line.split(b"\t") for line in sys.stdin.buffer), itemgetter(0)):
    sys.stdout.buffer.write(b"%s\t%d\n" % (word, sum(int(pair[1]) for pair in pairs)))
