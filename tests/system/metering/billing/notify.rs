//! `notify=`.

use testbed::run_concurrently;

use super::*;

const PARAMETERS: &str = "quota=100 overage=50% notify=80%,100%";

/// Waits for `expected_count` events in the logs of `nodes`, and returns their percentages.
#[track_caller]
fn wait_for_events(nodes: &[&Nginx], expected_count: usize) -> Vec<u32> {
    let read_percentages = || {
        let lines = nodes
            .iter()
            .flat_map(|nginx| nginx.find_log_lines(" has used "));
        Vec::from_iter(lines.filter_map(|line| {
            line.split(" has used ")
                .nth(1)?
                .split('%')
                .next()?
                .parse()
                .ok()
        }))
    };
    wait_until("the events", || read_percentages().len() >= expected_count);
    let mut percentages = read_percentages();
    percentages.sort();
    percentages
}

#[test]
fn logs_each_threshold_once_per_period_by_final_cost() {
    run_in_each_store(PARAMETERS, |nginx, api_node, clock| {
        send_request(nginx, "key=s3cret&label=acme&cost=95&final=79");
        send_request(nginx, "key=other&cost=100");
        assert_eq!(wait_for_events(&[nginx], 2), [80, 100]);
        assert_eq!(nginx.find_log_lines("acme\""), [""; 0]);

        send_request(nginx, "key=s3cret&label=acme");
        let id = call_api(api_node, "lookup", json!({"key": "s3cret"}))["id"].take();
        nginx.wait_for_log(&format!(
            "a key of zone \"z\" has used 80% of its limit: 80 of 100 until 2030-04-01T00:00:00Z, id {}, label \"acme\"",
            id.as_str().unwrap()
        ));
        call_api(api_node, "set_usage", json!({"key": "s3cret", "used": 70}));
        send_request(nginx, "key=s3cret&cost=15");
        send_request(nginx, "key=s3cret&cost=15");
        assert_eq!(wait_for_events(&[nginx], 4), [80, 80, 100, 100]);

        advance_clock(clock, MONTH, [nginx, api_node]);
        send_request(nginx, "key=s3cret&cost=80");
        assert_eq!(wait_for_events(&[nginx], 5), [80, 80, 80, 100, 100]);
    });
}

#[test]
fn one_worker_of_a_fleet_logs_each_event() {
    let redis = Redis::start();
    let config = build_config(Some(&redis.url()), PARAMETERS).workers(2);
    let mut nodes = [(); 3].map(|()| config.clone().start());
    run_concurrently(6, |index| {
        for key in 0..20 {
            send_request(&nodes[index % 3], &format!("key={key}&cost=25"));
        }
    });
    nodes.iter_mut().for_each(Nginx::quit);
    assert_eq!(
        wait_for_events(&nodes.each_ref(), 40),
        [[80; 20], [100; 20]].concat()
    );
}
