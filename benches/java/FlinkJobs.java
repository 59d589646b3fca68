import java.io.BufferedOutputStream;
import java.io.FileDescriptor;
import java.io.FileOutputStream;
import java.io.IOException;
import java.io.PrintStream;
import java.nio.charset.StandardCharsets;
import java.time.Duration;
import java.time.Instant;
import java.util.Locale;
import java.util.StringTokenizer;
import org.apache.flink.api.common.eventtime.WatermarkStrategy;
import org.apache.flink.api.common.functions.MapFunction;
import org.apache.flink.api.common.typeinfo.Types;
import org.apache.flink.api.java.tuple.Tuple2;
import org.apache.flink.api.java.tuple.Tuple4;
import org.apache.flink.configuration.Configuration;
import org.apache.flink.configuration.PipelineOptions;
import org.apache.flink.shaded.jackson2.com.fasterxml.jackson.databind.ObjectMapper;
import org.apache.flink.shaded.jackson2.com.fasterxml.jackson.databind.ObjectReader;
import org.apache.flink.streaming.api.datastream.DataStream;
import org.apache.flink.streaming.api.environment.StreamExecutionEnvironment;
import org.apache.flink.streaming.api.functions.sink.legacy.SinkFunction;
import org.apache.flink.streaming.api.functions.windowing.WindowFunction;
import org.apache.flink.streaming.api.windowing.assigners.EventTimeSessionWindows;
import org.apache.flink.streaming.api.windowing.assigners.GlobalWindows;
import org.apache.flink.streaming.api.windowing.assigners.SlidingEventTimeWindows;
import org.apache.flink.streaming.api.windowing.assigners.TumblingEventTimeWindows;
import org.apache.flink.streaming.api.windowing.assigners.WindowAssigner;
import org.apache.flink.streaming.api.windowing.windows.TimeWindow;
import org.apache.flink.util.Collector;

/**
 * Flink's side of the streams suite, from a loopback socket to standard output.
 * Arguments: CORES PORT, then `words`, or `csv|jsonl tumbling|sliding|session`.
 */
public class FlinkJobs {
    private static final ObjectReader JSON = new ObjectMapper().readerFor(JsonEvent.class);
    private static final PrintStream OUTPUT = new PrintStream(
            new BufferedOutputStream(new FileOutputStream(FileDescriptor.out), 1 << 16), false, StandardCharsets.UTF_8);

    public static class JsonEvent {
        public long ts;
        public String key;
        public long value;
    }

    /** Time, key, count and sum. Tuples have Flink's quickest serializer. */
    public static class Event extends Tuple4<Long, String, Long, Long> {
        public Event() {}

        Event(long time, String key, long count, long sum) {
            super(time, key, count, sum);
        }
    }

    public static void main(String[] arguments) throws Exception {
        var settings = new Configuration().set(PipelineOptions.OBJECT_REUSE, true);
        var flink = StreamExecutionEnvironment.createLocalEnvironment(Integer.parseInt(arguments[0]), settings);
        DataStream<String> lines = flink.socketTextStream("127.0.0.1", Integer.parseInt(arguments[1]));
        DataStream<String> results = switch (arguments[2]) {
            case "words" -> countWords(lines);
            case "csv" -> sumWindows(lines, FlinkJobs::parseCsv, arguments[3]);
            case "jsonl" -> sumWindows(lines, FlinkJobs::parseJson, arguments[3]);
            default -> throw new IllegalArgumentException(arguments[2]);
        };
        results.addSink(new SinkFunction<>() {
            @Override
            public void invoke(String line, Context context) {
                OUTPUT.println(line);
            }

            @Override
            public void finish() {
                OUTPUT.flush();
            }
        });
        flink.execute();
    }

    /** Prints only the final counts, which is less work than millrun's running totals. */
    private static DataStream<String> countWords(DataStream<String> lines) {
        return lines.flatMap((String line, Collector<Tuple2<String, Long>> out) -> {
                    for (var words = new StringTokenizer(line.toLowerCase(Locale.ROOT)); words.hasMoreTokens(); ) {
                        out.collect(Tuple2.of(words.nextToken(), 1L));
                    }
                }, Types.TUPLE(Types.STRING, Types.LONG))
                .keyBy(pair -> pair.f0, Types.STRING)
                .window(GlobalWindows.createWithEndOfStreamTrigger())
                .reduce((a, b) -> Tuple2.of(a.f0, a.f1 + b.f1))
                .map(pair -> pair.f0 + "\t" + pair.f1);
    }

    private static DataStream<String> sumWindows(
            DataStream<String> lines, MapFunction<String, Event> parse, String kind) {
        WindowAssigner<Object, TimeWindow> windows = switch (kind) {
            case "tumbling" -> TumblingEventTimeWindows.of(Duration.ofSeconds(10));
            case "sliding" -> SlidingEventTimeWindows.of(Duration.ofSeconds(60), Duration.ofSeconds(10));
            case "session" -> EventTimeSessionWindows.withGap(Duration.ofMillis(500));
            default -> throw new IllegalArgumentException(kind);
        };
        WindowFunction<Event, String, String, TimeWindow> describe = (key, window, totals, out) -> {
            Event total = totals.iterator().next();
            out.collect(Instant.ofEpochMilli(window.getStart()) + "," + Instant.ofEpochMilli(window.getEnd())
                    + "," + key + "," + total.f2 + "," + total.f3);
        };
        // One parser chains to the source, which saves a shuffle of the raw lines.
        return lines.map(parse).returns(Event.class).setParallelism(1)
                .assignTimestampsAndWatermarks(WatermarkStrategy.<Event>forBoundedOutOfOrderness(Duration.ofSeconds(1))
                        .withTimestampAssigner((event, previous) -> event.f0))
                .keyBy(event -> event.f1, Types.STRING)
                .window(windows)
                .reduce((a, b) -> new Event(a.f0, a.f1, a.f2 + b.f2, a.f3 + b.f3), describe, Types.STRING);
    }

    private static Event parseCsv(String line) {
        int first = line.indexOf(',');
        int last = line.lastIndexOf(',');
        long value = Long.parseLong(line, last + 1, line.length(), 10);
        return new Event(Long.parseLong(line, 0, first, 10), line.substring(first + 1, last), 1, value);
    }

    private static Event parseJson(String line) throws IOException {
        JsonEvent event = JSON.readValue(line);
        return new Event(event.ts, event.key, 1, event.value);
    }
}
