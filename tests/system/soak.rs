//! The shortest run of `make soak`, and a check that each rule detects an injected fault.

use testbed::soak::{Report, Rule, Soak, run_billing_soak};

fn run_soak(injected_faults: &[Rule]) -> Report {
    let soak = Soak {
        seconds: 0.0,
        seed: 1,
        injected_violations: injected_faults.to_vec(),
    };
    soak.run(|_| {})
}

#[testbed::requires(stream)]
#[test]
fn invariants_hold_under_every_fault() {
    // On a loaded machine Redis may never count as healthy. No other violation is retried.
    let mut report = run_soak(&[]);
    for _ in 0..2 {
        if report.list_violated_rules() == [Rule::AllExercised] {
            report = run_soak(&[]);
        }
    }
    assert_eq!(report.list_violated_rules(), [], "\n{report}");
}

#[test]
fn billing_export_equals_backend_on_one_server() {
    assert!(run_billing_soak(false, 0.0, 1).unwrap() > 100);
}

#[test]
fn billing_export_equals_backend_on_cluster() {
    assert!(run_billing_soak(true, 0.0, 2).unwrap() > 100);
}

#[testbed::requires(stream)]
#[test]
fn every_rule_detects_its_injected_fault() {
    // On a loaded machine the clients may be too slow to exceed a limit, so retry up to three
    // times.
    let mut untriggered_rules = Rule::all().to_vec();
    for _ in 0..3 {
        let violated_rules = run_soak(&untriggered_rules).list_violated_rules();
        untriggered_rules.retain(|rule| !violated_rules.contains(rule));
        if untriggered_rules.is_empty() {
            return;
        }
    }
    panic!("these rules did not detect their injected faults: {untriggered_rules:?}");
}
