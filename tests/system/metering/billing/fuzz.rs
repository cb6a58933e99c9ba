//! Seeded corruption of an import's CSV, and of the rows in a state file.

use std::assert_matches;
use std::fs::File;
use std::os::unix::fs::FileExt;

use fastrand::Rng;

use super::*;

const PLANS: &str = "quota=$arg_plan default=100 anchor=$arg_day";

/// Inserts, replaces or deletes up to two characters.
fn corrupt_text(text: &str, rng: &mut Rng) -> String {
    let alphabet = Vec::from_iter("\",;\t\r\n\0 -.=09x\u{feff}é".chars());
    let mut characters = Vec::from_iter(text.chars());
    for _ in 0..rng.usize(..3) {
        let start = rng.usize(..characters.len());
        let replacement = rng.choice(&alphabet).copied().filter(|_| rng.bool());
        characters.splice(start..start + rng.usize(..2), replacement);
    }
    String::from_iter(characters)
}

#[test]
fn corrupt_csv_is_imported_whole_or_not_at_all() {
    let nginx = build_config(None, PLANS).start();
    let (mut rng, mut accepted_count) = (Rng::with_seed(1), 0);
    const CASE_COUNT: usize = 80;
    for used in 1..=CASE_COUNT {
        let delimiter = rng.choice([",", ";", "\t", "|"]).unwrap();
        let csv = format!(
            "key,used,label,limit,anchor,credit\ns3cret-a,{used},\"A \"\"1\"\"\",1 200,31,5\r\ns3cret-b,{used}.0,=1+1,,,\n"
        );
        let csv = corrupt_text(&csv.replace(',', delimiter), &mut rng);
        let former_rows = list_rows(&nginx, json!({}));
        let output = run_zone_command(&nginx, "import - --json", &csv);
        if output.exit_code != 0 {
            output.assert_fatal_error("");
            assert_eq!(list_rows(&nginx, json!({})), former_rows, "{csv:?}");
            continue;
        }
        accepted_count += 1;
        let export = run_zone_command(&nginx, "export", "").stdout;
        for file in [csv, export] {
            let report = run_zone_command(&nginx, "import - --json", &file).json();
            assert_eq!(report["changed"], 0, "{file:?}");
        }
    }
    assert!(
        (10..CASE_COUNT - 10).contains(&accepted_count),
        "{accepted_count} files were accepted"
    );
}

#[test]
fn corrupt_rows_in_a_state_file_cause_no_crash_or_hang() {
    /// The file's header, whose corruption `tests/logic/state_file.rs` covers.
    const HEADER_LENGTH: usize = 512;
    let config = build_config(None, &format!("{PLANS} state=z.state")).replace("z:4m", "z:32k");
    let (mut nginx, mut rng) = (config.start(), Rng::with_seed(1));
    let send_requests = |nginx: &Nginx, key_count: usize| {
        let mut connection = nginx.connect();
        for key in 0..key_count {
            let request = Request::get(format!("/?key={key}&label=a&day={}&final=3", key % 31 + 1));
            assert_matches!(connection.send(&request).status, 200 | 429);
        }
    };
    send_requests(&nginx, 20);
    nginx.stop();
    let path = nginx.directory().join("z.state");
    let bytes = std::fs::read(&path).unwrap();
    let used_words = Vec::from_iter(
        (HEADER_LENGTH..bytes.len())
            .step_by(8)
            .filter(|&offset| bytes[offset..][..8] != [0; 8]),
    );
    let mut started_count = 0;
    for _ in 0..25 {
        std::fs::write(&path, &bytes).unwrap();
        let file = File::options().write(true).open(&path).unwrap();
        for _ in 0..20 {
            let word = [u64::MAX, 0, 1, rng.u64(..32), rng.u64(..)][rng.usize(..5)];
            file.write_all_at(
                &word.to_le_bytes(),
                *rng.choice(&used_words).unwrap() as u64,
            )
            .unwrap();
        }
        if let Err(output) = nginx.try_start() {
            assert!(output.contains("is damaged"), "{output}");
            continue;
        }
        started_count += 1;
        send_requests(&nginx, 30);
        assert_matches!(try_call_api(&nginx, "usage", json!({})).status, 200 | 409);
        nginx.stop();
    }
    assert!(started_count > 0);
}
