//! The flags that send a job to a Spark cluster.

use std::path::PathBuf;

use clap::Args;
use millrun::Spark;

use super::options::with;

#[derive(Args)]
#[command(next_help_heading = "Spark")]
pub struct SparkOptions {
    /// Run on the cluster at this master, such as yarn; --threads and --memory [1GiB] are then those of each task
    #[arg(long, value_name = "MASTER")]
    spark: Option<String>,
    /// A setting for Spark, such as spark.executor.instances=20
    #[arg(long, value_name = "KEY=VALUE", requires = "spark", value_parser = setting)]
    spark_conf: Vec<(String, String)>,
    /// The input of one task [default: a core's share, from 8MiB to 256MiB]
    #[arg(long, value_name = "SIZE", requires = "spark")]
    split_size: Option<bytesize::ByteSize>,
    /// Add Spark's own log to this file [default: kept only if Spark fails]
    #[arg(long, value_name = "FILE", requires = "spark")]
    spark_log: Option<PathBuf>,
}

fn setting(text: &str) -> Result<(String, String), &'static str> {
    text.split_once('=').map(|(key, value)| (key.into(), value.into())).ok_or("give KEY=VALUE")
}

impl SparkOptions {
    pub fn spark(&self) -> Option<Spark> {
        let mut spark = Spark::new(self.spark.as_ref()?);
        spark = self.spark_conf.iter().fold(spark, |spark, (key, value)| spark.conf(key, value));
        spark = with(spark, self.split_size.map(|size| size.as_u64()), Spark::split_bytes);
        Some(with(spark, self.spark_log.as_ref(), Spark::log))
    }
}
