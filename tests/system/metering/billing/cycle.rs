//! The billing cycle of docs/recipes.md, on `nginx-conf/paid-api.conf`.

use testbed::BackendResponse;

use super::*;

fn start_accounts_and_api() -> Backend {
    Backend::start(|request| match request.target.as_str() {
        "/authenticate" => (BackendResponse::ok().header("X-Customer", "acme"))
            .header("X-Plan-Burst", 100)
            .header("X-Plan-Month", 50)
            .header("X-Plan-Overage", "20%")
            .header("X-Billing-Day", 20),
        "/v1/broken" => BackendResponse::status(502),
        _ => BackendResponse::ok(),
    })
}

fn run_billing_cycle(redis: Option<&Redis>) {
    let (backend, clock) = (start_accounts_and_api(), FakeClock::create_frozen());
    let mut config = Config::from_example("paid-api.conf", backend.addr()).clock(&clock);
    if let Some(redis) = redis {
        let declaration = format!(
            "origin_limit_redis main {} timeout=5s; origin_limit_key",
            redis.url()
        );
        config = config
            .replace("origin_limit_key", &declaration)
            .replace("period=month", "period=month redis=main");
    }
    let mut nginx = config.start();
    let run_month_command = |nginx: &Nginx, command: &str, input: &str| {
        let output = run_zone_command(nginx, &format!("{command} --zone month"), input);
        assert_eq!(output.exit_code, 0, "{output:?}");
        output.stdout
    };
    let count_admitted = |nginx: &Nginx, request_count| {
        let statuses = nginx.collect_statuses(&Request::get("/v1/"), request_count);
        statuses.iter().filter(|&&status| status == 200).count()
    };

    run_month_command(&nginx, "import -", "key,used,anchor\nacme,35,20\n");
    assert_eq!(nginx.get("/v1/broken").status, 502);
    assert_eq!(count_admitted(&nginx, 5), 5);
    assert!(
        nginx
            .wait_for_log("has used 80%")
            .contains("label \"acme\"")
    );
    assert_eq!(count_admitted(&nginx, 22), 20);
    nginx.wait_for_log("has used 100%");

    for _ in 0..2 {
        run_month_command(
            &nginx,
            "credit --amount 4 --idempotency-key ticket-4711",
            "acme\n",
        );
    }
    nginx.quit();
    nginx.try_start().unwrap();
    assert_eq!(count_admitted(&nginx, 5), 4);

    nginx.quit();
    clock.advance(Duration::from_hours(3 * 24));
    nginx.try_start().unwrap();
    assert_eq!(count_admitted(&nginx, 2), 2);
    let invoice = run_month_command(&nginx, "export --period previous", "");
    assert!(
        invoice.ends_with(",acme,2030-02-20T00:00:00Z,2030-03-20T00:00:00Z,50,4,64,10\n"),
        "{invoice}"
    );

    nginx.quit();
    let log = nginx.read_file("usage.jsonl");
    let events = Vec::from_iter(
        log.lines()
            .map(|line| serde_json::from_str::<Value>(line).unwrap()),
    );
    assert_eq!(
        select_fields(&events[0], "specversion subject data"),
        json!(["1.0", "acme", {"cost": 1}])
    );
    assert_eq!(events.len(), 64 - 35 + 2);
}

#[test]
fn invoices_a_month_from_a_state_file() {
    run_billing_cycle(None);
}

#[test]
fn invoices_a_month_from_redis() {
    run_billing_cycle(Some(&start_redis_without_time()));
}
