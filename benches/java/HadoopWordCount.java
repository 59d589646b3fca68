import java.io.IOException;
import java.util.Locale;
import java.util.StringTokenizer;
import org.apache.hadoop.conf.Configuration;
import org.apache.hadoop.fs.Path;
import org.apache.hadoop.io.LongWritable;
import org.apache.hadoop.io.Text;
import org.apache.hadoop.mapreduce.Job;
import org.apache.hadoop.mapreduce.Mapper;
import org.apache.hadoop.mapreduce.lib.input.FileInputFormat;
import org.apache.hadoop.mapreduce.lib.output.FileOutputFormat;
import org.apache.hadoop.mapreduce.lib.reduce.LongSumReducer;

/** Counts words in Hadoop's local mode and prints the job's seconds. Arguments: INPUT OUTPUT TEMP CORES. */
public class HadoopWordCount {
    public static class Words extends Mapper<LongWritable, Text, Text, LongWritable> {
        private final Text word = new Text();
        private final LongWritable one = new LongWritable(1);

        @Override
        protected void map(LongWritable offset, Text line, Context context) throws IOException, InterruptedException {
            for (var words = new StringTokenizer(line.toString().toLowerCase(Locale.ROOT)); words.hasMoreTokens(); ) {
                word.set(words.nextToken());
                context.write(word, one);
            }
        }
    }

    public static void main(String[] arguments) throws Exception {
        var settings = new Configuration();
        settings.set("hadoop.tmp.dir", arguments[2]);
        settings.set("mapreduce.jobtracker.staging.root.dir", arguments[2]);
        settings.set("mapreduce.local.map.tasks.maximum", arguments[3]);
        // Large enough that a map task spills once.
        settings.setInt("mapreduce.task.io.sort.mb", 256);
        settings.setInt("mapreduce.client.completion.pollinterval", 20);

        Job job = Job.getInstance(settings);
        job.setMapperClass(Words.class);
        job.setCombinerClass(LongSumReducer.class);
        job.setReducerClass(LongSumReducer.class);
        job.setOutputKeyClass(Text.class);
        job.setOutputValueClass(LongWritable.class);
        FileInputFormat.addInputPath(job, new Path(arguments[0]));
        FileOutputFormat.setOutputPath(job, new Path(arguments[1]));

        job.submit();
        long start = System.nanoTime();
        boolean succeeded = job.waitForCompletion(false);
        System.out.println((System.nanoTime() - start) / 1e9);
        System.exit(succeeded ? 0 : 1);
    }
}
