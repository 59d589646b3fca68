import java.io.IOException;
import java.nio.charset.StandardCharsets;
import java.nio.file.Files;
import java.nio.file.Path;
import java.util.List;
import org.apache.hadoop.io.DataOutputBuffer;
import org.apache.hadoop.io.LongWritable;
import org.apache.hadoop.io.RawComparator;
import org.apache.hadoop.io.Text;
import org.apache.hadoop.io.Writable;
import org.apache.hadoop.mapred.JobConf;
import org.apache.hadoop.mapred.Partitioner;
import org.apache.hadoop.util.ReflectionUtils;

/**
 * Judges part files by Hadoop's own classes. Each argument is a job's folder, with its `properties` and its parts in
 * `out`. For each it prints a line: how many keys there are, and then the first that is out of place, if any.
 */
public class HadoopKeys {
    public static void main(String[] folders) throws IOException {
        for (String folder : folders) {
            var settings = new JobConf(false);
            settings.setMapOutputKeyClass(Text.class);
            for (String line : Files.readAllLines(Path.of(folder, "properties"))) {
                String[] setting = line.split("=", 2);
                settings.set(setting[0], setting[1]);
            }
            System.out.println(judge(folder, settings));
        }
    }

    @SuppressWarnings("unchecked")
    static String judge(String folder, JobConf settings) throws IOException {
        Partitioner<Writable, Text> partitioner = ReflectionUtils.newInstance(settings.getPartitionerClass(), settings);
        RawComparator<?> order = settings.getOutputKeyComparator();
        int parts = settings.getNumReduceTasks(), keys = 0;
        for (int part = 0; part < parts; part++) {
            Path file = Path.of(folder, "out", String.format("part-%05d", part));
            List<String> lines = Files.readAllLines(file, StandardCharsets.ISO_8859_1);
            DataOutputBuffer last = null;
            for (int row = 0; row < lines.size(); row++, keys++) {
                Writable key = settings.getMapOutputKeyClass() == Text.class
                    ? new Text(lines.get(row).getBytes(StandardCharsets.ISO_8859_1))
                    : new LongWritable(Long.parseLong(lines.get(row).split("\t")[0]));
                var next = new DataOutputBuffer();
                key.write(next);
                if (partitioner.getPartition(key, new Text(), parts) != part) {
                    return keys + " '" + key + "' is not of part " + part;
                }
                // Of two keys that both lack a field, Hadoop says either way round that the first is less, or greater.
                if (last != null && compare(order, last, next) > 0 && compare(order, next, last) <= 0) {
                    return keys + " '" + key + "' belongs before '" + lines.get(row - 1) + "'";
                }
                last = next;
            }
        }
        return String.valueOf(keys);
    }

    static int compare(RawComparator<?> order, DataOutputBuffer a, DataOutputBuffer b) {
        return order.compare(a.getData(), 0, a.getLength(), b.getData(), 0, b.getLength());
    }
}
