//! `overage=`.

use super::*;

#[test]
fn admits_a_percentage_above_the_plan_that_the_headers_describe() {
    for overage in ["25%", "$arg_overage"] {
        run_in_each_store(
            &format!("quota=$arg_plan default=1 overage={overage}"),
            |nginx, api_node, _| {
                let send_with_cost = |cost| {
                    let response = nginx.get(&format!("/?key=a&plan=100&overage=25&cost={cost}"));
                    let [limit, remaining] = ["X-RateLimit-Limit", "X-RateLimit-Remaining"]
                        .map(|name| response.parse_integer_header(name));
                    (response.status, limit, remaining)
                };
                assert_eq!(
                    [90, 20, 16, 14].map(send_with_cost),
                    [(200, 100, 10), (200, 100, 0), (429, 100, 0), (200, 100, 0)]
                );
                let usage = nginx.get("/usage?key=a&plan=100&overage=25").json();
                assert_eq!(
                    select_fields(&usage["z"], "limit used remaining"),
                    json!([100, 124, 0])
                );
                if overage != "25%" {
                    let command = "lookup --json --overage 25%";
                    assert_eq!(run_zone_command(api_node, command, "a").json()["used"], 124);
                }
                let lookup = call_api(api_node, "lookup", json!({"key": "a", "cost": 1}));
                let expected_lookup = if overage == "25%" {
                    json!([124, true, []])
                } else {
                    json!([124, null, ["overage"]])
                };
                assert_eq!(
                    select_fields(&lookup, "used passes unknown"),
                    expected_lookup
                );
                assert_eq!([1, 1].map(send_with_cost), [(200, 100, 0), (429, 100, 0)]);
                wait_for_rows(api_node, "current", "used overage", json!([[125, 25]]));
                assert_eq!(
                    send_request(nginx, "key=b&plan=100&overage=25%&cost=125"),
                    200
                );
            },
        );
    }
}

#[test]
fn invalid_variable_admits_no_overage_and_is_logged() {
    let nginx = build_config(None, "quota=10 overage=$arg_overage").start();
    assert_eq!(send_request(&nginx, "key=a&cost=10"), 200);
    for overage in ["", "lots", "-5", "50000"] {
        assert_eq!(
            send_request(&nginx, &format!("key=a&overage={overage}")),
            429
        );
    }
    nginx.wait_for_log("unusable overage");
}

#[test]
fn invalid_parameters_fail_the_configuration_test() {
    for (parameters, expected_message) in [
        ("quota=10 overage=20", "such as 20%"),
        ("quota=10 overage=10001%", "from 0% to 10000%"),
        ("quota=10 notify=100%,80%", "ascending"),
        ("quota=10 notify=0%", "from 1%"),
        ("quota=10 notify=", "such as 80%,100%"),
        ("quota=10 notify=1%,2%,3%,4%,5%,6%,7%,8%,9%", "up to 8"),
        (
            "quota=10; origin_limit_zone all zone=w:64k quota=1r/s notify=80%",
            "needs period=",
        ),
    ] {
        let check = build_config(None, parameters).check();
        assert!(
            !check.ok && check.output.contains(expected_message),
            "{}",
            check.output
        );
    }
}
