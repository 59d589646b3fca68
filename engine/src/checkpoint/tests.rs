use std::fs;
use std::path::Path;

use super::*;

fn open(folder: &Path) -> Result<Checkpoints> {
    Checkpoints::open(&Checkpoint::new(folder))
}

fn file_of(bytes: &'static [u8]) -> StateFile {
    StateFile::new(move |to| crate::IoContext::at(to.write_all(bytes), "test"))
}

fn take(checkpoints: &Checkpoints, value: i64, files: &[&StateFile]) {
    let mut snapshot = Snapshot::default();
    snapshot.set("value", value).unwrap();
    files.iter().for_each(|file| snapshot.add("state", file));
    checkpoints.write(Instant::now(), Gathered::from([("slot".to_string(), vec![snapshot])])).unwrap();
}

fn contents(saved: &Saved) -> Vec<Vec<u8>> {
    saved.files(0, "state").iter().map(|path| fs::read(path).unwrap()).collect()
}

#[test]
fn a_file_is_written_once_and_removed_with_the_last_checkpoint_that_holds_it() {
    let folder = tempfile::tempdir().unwrap();
    let first = open(folder.path()).unwrap();
    let (kept, dropped) = (file_of(b"kept"), file_of(b"dropped"));
    take(&first, 1, &[&kept, &dropped]);
    take(&first, i64::MIN, &[&kept, &file_of(b"new")]);
    assert!(open(folder.path()).unwrap_err().to_string().contains("in use"));
    first.close();
    fs::write(folder.path().join("state-3-4.parquet"), "never committed").unwrap();

    let second = open(folder.path()).unwrap();
    assert_eq!((second.resumed_from(), second.job(), second.last().unwrap().bytes), (2, first.job(), 7));
    assert_eq!(second.saved("slot").get("value").unwrap(), Some(i64::MIN));
    assert_eq!(contents(&second.saved("slot")), [&b"kept"[..], b"new"]);
    assert!(folder.path().join("state-1-1.parquet").exists());
    assert_eq!(fs::read_dir(folder.path()).unwrap().count(), 3);
}

#[test]
fn any_changed_or_missing_byte_is_noticed() {
    let folder = tempfile::tempdir().unwrap();
    take(&open(folder.path()).unwrap(), 1, &[&file_of(b"state")]);
    for name in ["checkpoint.json", "state-1-1.parquet"] {
        let path = folder.path().join(name);
        let sound = fs::read(&path).unwrap();
        for at in 0..sound.len() - 1 {
            let mut flipped = sound.clone();
            flipped[at] ^= 1;
            for bytes in [&flipped[..], &sound[..at]] {
                fs::write(&path, bytes).unwrap();
                let error = open(folder.path()).unwrap_err().to_string();
                assert!(error.contains(name) || error.contains("format version 0"), "{error}");
            }
        }
        fs::remove_file(&path).unwrap();
        assert!(open(folder.path()).unwrap_err().to_string().contains(&format!("{name} is missing")));
        fs::write(&path, sound).unwrap();
    }
    assert_eq!(open(folder.path()).unwrap().resumed_from(), 1);
}

#[test]
fn a_job_is_known_by_its_facts_only_once_it_has_a_checkpoint() {
    let folder = tempfile::tempdir().unwrap();
    open(folder.path()).unwrap().identify("--by", "typo".into()).unwrap();
    let first = open(folder.path()).unwrap();
    first.identify("--by", "city".into()).unwrap();
    take(&first, 1, &[]);
    first.close();
    let second = open(folder.path()).unwrap();
    let error = second.identify("--by", "day".into()).unwrap_err().to_string();
    assert!(error.contains("it has --by 'city', and this job has --by 'day'"), "{error}");
    assert!(second.identity.lock().check_complete().is_err());
    second.identify("--by", "city".into()).unwrap();
    assert!(second.identity.lock().check_complete().is_ok());
}
