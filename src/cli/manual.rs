//! The manual pages, made from the same definitions as `--help`.

use clap::Command;
use clap_mangen::Man;
use clap_mangen::roff::{Roff, roman};
use millrun::{Error, Result};

/// The page of the subcommand called `name`, or else of the whole `program`.
pub fn page(mut program: Command, name: Option<&str>) -> Result<Vec<u8>> {
    program.build();
    let command = match name {
        Some(name) => {
            program.find_subcommand(name).ok_or_else(|| Error::Usage(format!("there is no command '{name}'")))?
        }
        None => &program,
    };
    // The generator would run the examples together as one justified paragraph.
    let sections = sections(&command.get_after_help().map(ToString::to_string).unwrap_or_default());
    let man = Man::new(command.clone().after_help(None::<&str>)).source(concat!("millrun ", env!("CARGO_PKG_VERSION")));
    let mut page = Vec::new();
    man.render(&mut page).map_err(|cause| Error::Io { place: "the manual".into(), cause })?;
    page.extend(sections.to_roff().into_bytes());
    Ok(page)
}

/// A section for each paragraph of `text`, which is a heading and then lines that must stay as they are.
fn sections(text: &str) -> Roff {
    let mut roff = Roff::new();
    for (heading, lines) in text.split("\n\n").filter_map(|paragraph| paragraph.split_once(":\n")) {
        roff.control("SH", [heading.to_uppercase().as_str()]).control("nf", []);
        for line in lines.lines() {
            roff.text([roman(line.strip_prefix("  ").unwrap_or(line))]);
        }
        roff.control("fi", []);
    }
    roff
}
