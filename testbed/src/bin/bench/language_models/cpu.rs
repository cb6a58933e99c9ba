//! A worker's CPU time, compared in short rounds of random order.

use testbed::process::read_cpu_time;
use testbed::{Backend, BackendResponse};

use super::*;
use crate::stats::compute_median;

const EVENT_COUNT: usize = 1000;
const EMBEDDINGS_LENGTH: usize = 10_000_000;

/// Prints one row, and returns the median microseconds of one call of `send` for each variant.
fn compare_variants(
    name: &str,
    nginx: &Nginx,
    (round_count, call_count): (usize, u32),
    mut send: impl FnMut(&str),
) -> [f64; 3] {
    let (worker, mut order) = (nginx.worker_pids()[0], [0, 1, 2]);
    let rounds = Vec::from_iter((0..round_count).map(|_| {
        let mut microseconds = [0.0; 3];
        fastrand::shuffle(&mut order);
        for index in order {
            let start = read_cpu_time(worker);
            (0..call_count).for_each(|_| send(VARIANTS[index]));
            microseconds[index] =
                ((read_cpu_time(worker) - start) / call_count).as_secs_f64() * 1e6;
        }
        microseconds
    }));
    let plain = compute_median(rounds.iter().map(|round| round[0]));
    let [meter, lua] =
        [1, 2].map(|index| compute_median(rounds.iter().map(|round| round[index] / round[0])));
    println!("| {name} | {plain:.1} µs | {meter:.2} | {lua:.2} |");
    [plain, plain * meter, plain * lua]
}

fn compare_requests(name: &str, config: Config, body: &Value, counts: (usize, u32)) -> [f64; 3] {
    let nginx = config.start();
    let (mut connection, body) = (nginx.connect(), body.clone());
    let requests = VARIANTS.map(|variant| build_request(&format!("/{variant}{CHAT_PATH}"), &body));
    compare_variants(name, &nginx, counts, |variant| {
        let index = VARIANTS.iter().position(|other| *other == variant).unwrap();
        assert_eq!(connection.send(&requests[index]).status, 200);
    })
}

/// Starts an nginx that answers every request with a chat completion.
pub fn start_completion_server() -> Nginx {
    let server = format!(
        "server {{ listen @ADDR@; keepalive_requests 1000000; default_type application/json; return 200 '{}'; }}",
        build_chat(20, "word").object
    );
    Config::new(server).without_module().start()
}

/// Returns the microseconds of a small metered request.
pub fn print_cpu_times() -> f64 {
    println!("| A worker's CPU time | plain `proxy_pass` | `meter=`, ratio | Lua recipe, ratio |");
    println!("| --- | ---: | ---: | ---: |");
    let (listener, chat) = (bind_backend(), build_chat(EVENT_COUNT as u64, "word"));
    let nginx = build_config(listener.local_addr().unwrap()).start();
    let events = [(); EVENT_COUNT].map(|()| {
        let token = String::from_iter((0..fastrand::usize(1..8)).map(|_| fastrand::lowercase()));
        build_chat(1, &token).token_event
    });
    for (name, events_per_write) in [
        ("1,000 events, one at a time", 1),
        ("1,000 events, 10 at a time", 10),
    ] {
        compare_variants(name, &nginx, (40, 1), |variant| {
            let mut stream = Stream::open(&nginx, &listener, variant);
            (events.chunks(events_per_write)).for_each(|batch| stream.forward_events(batch));
            stream.finish(&chat.last_events);
        });
    }

    let server = start_completion_server();
    let line =
        "The function returns \"None\" if the header is missing, and logs the request's path.\n";
    let prompt = build_body(&line.repeat(100_000 / line.len()), false);
    compare_requests(
        "A 100 kB prompt",
        build_config(server.addr()),
        &prompt,
        (100, 10),
    );
    let config =
        build_config(server.addr()).replace("listen", "client_body_buffer_size 128k; listen");
    compare_requests(
        "The same, with `client_body_buffer_size 128k`",
        config,
        &prompt,
        (100, 10),
    );
    let small_body = build_body("Hello", false);
    let [_, small_request, _] = compare_requests(
        "A small request",
        build_config(server.addr()),
        &small_body,
        (50, 100),
    );

    let vector = Vec::from_iter((0..1536).map(|_| f64::from(fastrand::i32(..)) / 1e10));
    let item = json!({"object": "embedding", "embedding": vector}).to_string();
    let items = vec![item.as_str(); EMBEDDINGS_LENGTH / item.len()].join(",");
    let embeddings =
        format!(r#"{{"data":[{items}],"usage":{{"prompt_tokens":9,"total_tokens":9}}}}"#);
    let backend = Backend::start(move |_| BackendResponse::ok().body(embeddings.clone()));
    let [plain, metered, _] = compare_requests(
        "10 MB of embeddings",
        build_config(backend.addr()),
        &small_body,
        (15, 1),
    );
    let gigabytes_per_second = EMBEDDINGS_LENGTH as f64 / 1e3 / (metered - plain);
    println!(
        "\nThe added time for the embeddings corresponds to {gigabytes_per_second:.1} GB/s.\n"
    );
    small_request
}
