//! `nginx-conf/model-server.conf`.

use super::*;

#[test]
fn limits_tokens_per_model_group_and_charges_the_budget() {
    let server = ModelServer::start();
    let nginx = Config::from_example("model-server.conf", server.addr()).start();
    let send = |request: Request| nginx.send(&request.header("Authorization", "Bearer alice"));
    let send_chat = |model: &str| {
        let body = json!({"model": model, "stream": true}).to_string();
        send(Request::post(CHAT_PATH, body).header("X-Input-Tokens", "49500")).status
    };
    assert_eq!(
        ["large-1", "large-2", "small-1"].map(send_chat),
        [200, 429, 200]
    );
    assert_eq!(send(Request::get("/v1/models")).status, 200);
    // 49,500 input and 20 output tokens at each model's prices.
    wait_until("the budget's usage", || {
        send(Request::get("/usage")).json()["budget"]["used"] == 148_800 + 7437
    });
    let log = nginx.read_file("model-usage.log");
    assert!(
        log.contains(r#""model":"small-1","input_tokens":"49500","output_tokens":"20""#),
        "{log}"
    );
}
