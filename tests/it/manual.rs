//! The shell examples and the links of the manual, and the examples of `--help`.

use std::path::{Path, PathBuf};

use crate::common::Scratch;
use crate::sockets::serve;

const ROOT: &str = env!("CARGO_MANIFEST_DIR");

const SALES: &str = "city,store,day,amount,price,quantity,fare,text,user.name,email
Rome,1,2026-01-13,120.5,2.5,3,9.5,Good food,Ann,
Oslo,2,2026-01-14,80,4,2,12,Cold,,bo@example.com
";
const EVENTS: &str = r#"{"ts": "2026-01-13T09:30:00Z", "page": "/", "status": 503}
"#;

/// The files that the examples name.
const FILES: [(&str, &str); 16] = [
    ("LICENSE-APACHE", include_str!("../../LICENSE-APACHE")),
    ("examples/data/readings.csv", include_str!("../../examples/data/readings.csv")),
    ("books/a.txt", "To be or not to be\n"),
    ("inputs/a.txt", "all the words\n"),
    ("words.txt", "b\na\nb\n"),
    ("app.log", "started\n"),
    ("access.log", "10.0.0.1 GET / 503 17\n"),
    ("sales.csv", SALES),
    ("sales/a.csv", SALES),
    ("reviews.csv", SALES),
    ("stores.csv", "id,region\n1,south\n"),
    ("events.jsonl", EVENTS),
    ("events/a.jsonl", EVENTS),
    ("logs/a.log", EVENTS),
    ("map.py", "#!/usr/bin/env python3\nfor word in open(0).read().split(): print(word, 1, sep='\\t')\n"),
    ("sum.py", "#!/usr/bin/env python3\nprint('all', sum(int(line.split()[1]) for line in open(0)), sep='\\t')\n"),
];

/// Each page's path and text.
fn pages() -> Vec<(PathBuf, String)> {
    let docs = std::fs::read_dir(Path::new(ROOT).join("docs")).unwrap().map(|entry| entry.unwrap().path());
    let paths = docs.filter(|path| path.extension().is_some_and(|extension| extension == "md"));
    let read = |path: PathBuf| (path.clone(), std::fs::read_to_string(path).unwrap());
    paths.chain([Path::new(ROOT).join("README.md")]).map(read).collect()
}

/// The code blocks of all pages that are in `language`, with continued lines joined.
fn blocks(language: &str) -> Vec<String> {
    let of_page = |(_, text): (PathBuf, String)| {
        let blocks = text.split("```").skip(1).step_by(2).filter_map(|block| block.split_once('\n'));
        Vec::from_iter(blocks.filter(|block| block.0 == language).map(|block| block.1.replace("\\\n", "")))
    };
    pages().into_iter().flat_map(of_page).collect()
}

/// Runs the lines that call the command, each among fresh files. Servers of our own stand in for their sockets.
fn run_examples<'a>(lines: impl Iterator<Item = &'a str>) -> usize {
    let is_example = |line: &&str| line.starts_with("millrun ") || line.contains("<(millrun ");
    let examples = Vec::from_iter(lines.map(str::trim_start).filter(is_example));
    for example in &examples {
        let words = example.split(' ').map(|word| match word.split_once("://") {
            Some(("tcp" | "listen", _)) => serve(vec![EVENTS.into()]),
            None if word.starts_with("127.0.0.1:") => "127.0.0.1:0".into(),
            _ => word.into(),
        });
        let last_flag = match example {
            // These need a service, so only their flags are checked.
            _ if ["kafka://", "s3://", "--spark"].iter().any(|sign| example.contains(sign)) => "--help",
            // This would never end.
            _ if example.contains("--follow") => "--explain",
            _ => "",
        };
        let scratch = Scratch::new(&FILES);
        scratch.write("client.properties", "security.protocol=ssl\n");
        for table in ["huge", "trips", "reviews"].map(|name| format!("{name}.parquet")) {
            if example.contains(&table) {
                scratch.ok(&format!("millrun map sales.csv -o {table}"));
            }
        }
        scratch
            .ok(&format!("millrun() {{ command millrun \"$@\" {last_flag}; }}\n{}", Vec::from_iter(words).join(" ")));
    }
    examples.len()
}

#[test]
fn the_shell_examples_run() {
    assert!(run_examples(blocks("sh").iter().flat_map(|block| block.lines())) >= 25);
}

#[test]
fn the_console_examples_print_what_they_show() {
    let (scratch, sessions) = (Scratch::new(&FILES), format!("\n{}", blocks("console").concat()));
    assert!(sessions.contains("$ millrun"));
    for (command, shown) in sessions.trim_end().split("\n$ ").filter_map(|step| step.split_once('\n')) {
        assert_eq!(scratch.ok(command).trim_end(), shown, "{command}");
    }
}

#[test]
fn each_command_has_examples_that_run_and_a_manual_page() {
    let scratch = Scratch::new(&[]);
    let overview = scratch.ok("millrun --help");
    let listed = overview.lines().skip_while(|line| *line != "Commands:").skip(1);
    let names = Vec::from_iter(listed.map_while(|line| line.split_whitespace().next()).filter(|name| *name != "help"));
    assert!(names.contains(&"wordcount") && names.contains(&"man"), "{names:?}");
    for name in names.into_iter().chain([""]) {
        // An example that a narrow terminal wraps can't be pasted.
        let help = scratch.ok(&format!("COLUMNS=80 millrun {name} --help")).replace("\\\n", "");
        assert!(run_examples(help.lines().skip_while(|line| *line != "Examples:")) > 0, "{help}");
        assert!(scratch.ok(&format!("millrun man {name}")).contains(".SH EXAMPLES\n.nf\n"), "{name}");
    }
}

#[test]
fn links_lead_to_files_and_headings() {
    let anchor = |heading: &str| {
        heading.trim().to_lowercase().replace(' ', "-").replace(|c: char| !c.is_alphanumeric() && !"-_".contains(c), "")
    };
    for (page, text) in pages() {
        let links = text.split("](").skip(1).filter_map(|rest| rest.split_once(')')).map(|(link, _)| link);
        for link in links.filter(|link| !link.contains("://")) {
            let (file, heading) = link.split_once('#').unwrap_or((link, ""));
            let target = if file.is_empty() { page.clone() } else { page.with_file_name(file) };
            assert!(target.exists(), "{}: {link}", page.display());
            if !heading.is_empty() {
                let text = std::fs::read_to_string(target).unwrap();
                let mut headings = text.lines().filter_map(|line| line.strip_prefix('#'));
                let is_meant = |other: &str| anchor(other.trim_start_matches('#')) == heading;
                assert!(headings.any(is_meant), "{}: {link}", page.display());
            }
        }
    }
}
