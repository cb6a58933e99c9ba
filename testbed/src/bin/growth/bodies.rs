//! Keys from request bodies, meters and prices.

use testbed::ModelServer;

use super::*;

const CHAT_PATH: &str = "/v1/chat/completions";

pub const CASES: &[GrowthCase] = &[
    ("body: fields of a form", 100_000, |size| {
        measure_field(
            "application/x-www-form-urlencoded",
            "a=b&user=dana&".repeat(size),
        )
    }),
    ("body: parts of a multipart form", 20_000, |size| {
        let part = "--b\r\nContent-Disposition: form-data; name=\"user\"\r\n\r\ndana\r\n";
        measure_field(
            "multipart/form-data; boundary=b",
            part.repeat(size) + "--b--\r\n",
        )
    }),
    ("body: levels of nested JSON", 200_000, |size| {
        let nested = r#"{"a":"#.repeat(size) + "1" + &"}".repeat(size);
        measure_field(
            "application/json",
            format!(r#"{{"a":{nested},"user":"dana"}}"#),
        )
    }),
    ("meter: messages of a prompt", 50_000, |size| {
        let messages = r#"{"role":"user","content":"hello"},"#.repeat(size);
        let request = Request::post(CHAT_PATH, format!(r#"{{"messages":[{messages}{{}}]}}"#));
        measure_meter("", &[request])
    }),
    ("meter: events of a stream", 20_000, |size| {
        let request = Request::post(CHAT_PATH, r#"{"stream":true}"#);
        measure_meter("", &[request.header("X-Output-Tokens", size.to_string())])
    }),
    ("meter: prices, each used by a request", 300, |size| {
        let build_request =
            |index| Request::post(CHAT_PATH, format!(r#"{{"model":"model-{index}-mini"}}"#));
        let prices = repeat_template(size, "origin_limit_price model-#-* input=1 output=2;");
        measure_meter(&prices, &Vec::from_iter((0..size).map(build_request)))
    }),
];

fn measure_field(content_type: &str, body: String) -> ResourceCost {
    let (nginx, _) = start_servers(
        "origin_limit_key $user field=user; origin_limit_zone $user zone=z:64k quota=9r/h;",
        "client_max_body_size 0; location / { origin_limit zone=z; return 200 $user; }",
    );
    let request = Request::post("/", body).header("Content-Type", content_type);
    measure_cost(&nginx, || assert_eq!(nginx.send(&request).text(), "dana"))
}

/// Includes the loading of `prices`.
fn measure_meter(prices: &str, requests: &[Request]) -> ResourceCost {
    let backend = ModelServer::start();
    let http = format!(
        "{prices} origin_limit_price other input=1 output=1;
         origin_limit_zone all zone=tokens:64k quota=100000000r/h;
         origin_limit_zone all zone=budget:64k quota=1000000000 period=month;"
    );
    let server = format!(
        "client_max_body_size 0; origin_limit zone=tokens meter=tokens; origin_limit zone=budget meter=price cutoff;
         location / {{ proxy_pass http://{}; proxy_http_version 1.1; }}",
        backend.addr()
    );
    let (nginx, _) = start_servers(&http, &server);
    measure_cost(&nginx, || {
        nginx.reload();
        let mut connection = nginx.connect();
        requests
            .iter()
            .for_each(|request| assert_eq!(connection.send(request).status, 200));
    })
}
