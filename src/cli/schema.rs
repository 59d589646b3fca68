//! The command that shows what an input holds.

use clap::Args;
use millrun::arrow::datatypes::DataType;
use millrun::{Output, Pipeline, Result, printable};

use super::options::InputOptions;

/// Show an input's columns, their types, and its first rows
#[derive(Args)]
#[command(after_help = "Examples:
  millrun schema sales.csv
  millrun schema trips.parquet --rows 20")]
pub struct Schema {
    /// How many rows to show
    #[arg(long, value_name = "N", default_value_t = 5)]
    rows: usize,
    #[command(flatten)]
    input: InputOptions,
}

impl Schema {
    pub fn run(self) -> Result<()> {
        let first = Pipeline::read(self.input.input()).head(self.rows)?;
        let names: Vec<_> = first.schema.fields().iter().map(|field| printable(field.name())).collect();
        let width = names.iter().map(|name| name.chars().count()).max().unwrap_or(0);
        let types = first.schema.fields().iter().map(|field| type_name(field.data_type()));
        let listing: String = names.iter().zip(types).map(|(name, kind)| format!("{name:width$}  {kind}\n")).collect();
        super::print(format!("{listing}\n").as_bytes())?;
        let rows = first.rows.into_iter().map(Ok);
        Pipeline::from_batches(first.schema.clone(), rows).write(Output::stdout()).run().map(drop)
    }
}

fn type_name(data_type: &DataType) -> String {
    use DataType::*;
    match data_type {
        Boolean => "bool".into(),
        Utf8 | LargeUtf8 | Utf8View => "text".into(),
        Binary | LargeBinary | BinaryView | FixedSizeBinary(_) => "bytes".into(),
        Date32 | Date64 => "date".into(),
        Timestamp(_, None) => "timestamp".into(),
        Timestamp(_, Some(zone)) => format!("timestamp ({})", printable(zone)),
        Decimal32(digits, scale) | Decimal64(digits, scale) | Decimal128(digits, scale) | Decimal256(digits, scale) => {
            format!("decimal({digits}, {scale})")
        }
        List(item) | LargeList(item) | FixedSizeList(item, _) => format!("list of {}", type_name(item.data_type())),
        Map(entries, _) => format!("map of {}", type_name(entries.data_type())),
        Struct(fields) => {
            let fields =
                fields.iter().map(|field| format!("{}: {}", printable(field.name()), type_name(field.data_type())));
            format!("{{{}}}", fields.collect::<Vec<_>>().join(", "))
        }
        number if number.is_integer() => "int".into(),
        number if number.is_floating() => "float".into(),
        other => printable(&other.to_string().to_lowercase()).into_owned(),
    }
}
