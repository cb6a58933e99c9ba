//! `origin-limit import` and `export`.

use super::*;

const PLANS: &str = "quota=$arg_plan default=10 anchor=$arg_day";

#[test]
fn export_can_be_imported_into_another_store() {
    let clock = FakeClock::create_frozen();
    let source = build_config(None, PLANS).clock(&clock).start();
    for arguments in [
        "key=a&label==1+1&plan=100&day=31&cost=70",
        "key=b&label=b,\"c\"&day=20&cost=1&final=14",
        "key=c&plan=5&cost=2",
    ] {
        assert_eq!(send_request(&source, arguments), 200);
    }
    run_zone_command(&source, "credit --amount 3 --idempotency-key ticket", "b");
    let export = run_zone_command(&source, "export", "").stdout;
    let rows_without_ids =
        Vec::from_iter(export.lines().map(|line| line.split_once(',').unwrap().1));
    assert_eq!(
        rows_without_ids,
        [
            "label,start,end,limit,credit,used,overage",
            ",2030-03-01T00:00:00Z,2030-04-01T00:00:00Z,5,0,2,0",
            "'=1+1,2030-02-28T00:00:00Z,2030-03-31T00:00:00Z,100,0,70,0",
            "\"b,\"\"c\"\"\",2030-02-20T00:00:00Z,2030-03-20T00:00:00Z,10,3,14,1",
        ]
    );
    assert_eq!(
        run_zone_command(&source, "export --json", "").json()["rows"][1]["label"],
        "=1+1"
    );

    run_in_each_store(PLANS, |nginx, api_node, _| {
        for expected_changed_count in [3, 0] {
            let report = run_zone_command(api_node, "import - --json", &export).json();
            assert_eq!(
                select_fields(&report, "rows changed"),
                json!([3, expected_changed_count])
            );
            assert_eq!(run_zone_command(nginx, "export", "").stdout, export);
        }
        let send_with_cost =
            |cost| send_request(nginx, &format!("key=a&plan=100&day=31&cost={cost}"));
        assert_eq!([31, 30].map(send_with_cost), [429, 200]);
    });
}

#[test]
fn reports_each_bad_row_by_its_line_and_imports_nothing() {
    run_in_each_store(PLANS, |_, api_node, _| {
        let valid_rows = String::from_iter((0..250).map(|index| format!("s3cret{index};;1\r\n")));
        let file = format!(
            "\u{feff}Key;ID;Used;Anchor;End\r\n{valid_rows}\r\ns3cret7;;2\r\ns3cretx;;1,5\r\n;zz;3\r\ns3crety;;4;32\r\ns3cretz;;5;;2030-03-01T00:00:00Z\r\n"
        );
        let output = run_zone_command(api_node, "import -", &file);
        for expected_message in [
            "nothing was imported",
            "line 253: line 9 has the same key",
            "line 254: used is 1,5",
            "line 255: id is not",
            "line 256: anchor",
            "line 257: the period",
        ] {
            output.assert_fatal_error(expected_message);
        }
        let output = run_zone_command(
            api_node,
            "import - --dry-run",
            &format!("key;id;used\n{valid_rows}"),
        );
        assert_eq!(
            output.stdout,
            "Valid rows: 250. An import would change 250.\n"
        );
        assert_eq!(list_rows(api_node, json!({})), [Value::Null; 0]);
    });
}

#[test]
fn refuses_a_file_that_does_not_fit_the_zone() {
    let nginx = build_config(None, "quota=10")
        .replace("z:4m", "z:32k")
        .start();
    let rows = String::from_iter((0..3000).map(|index| format!("k{index},1\n")));
    run_zone_command(&nginx, "import -", &format!("key,used\n{rows}"))
        .assert_fatal_error("3,000 new keys");
    assert_eq!(list_rows(&nginx, json!({})), [Value::Null; 0]);
}
