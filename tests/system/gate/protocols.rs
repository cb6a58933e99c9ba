//! Queueing for each upstream protocol and request type.

use std::io::{self, Read, Write};
use std::net::{Ipv4Addr, SocketAddr, TcpListener, TcpStream};
use std::thread;

use testbed::{Backend, BackendResponse, Certificates, Config, Nginx, Request, http2, wait_until};

use super::{
    SINGLE_SLOT_GATE, build_gate_config, enqueue_request, get_outcome, run_and_wait_until_queued,
    send_held_request, start_with_slot_held, wait_for_access_log,
};

/// Queues `request` behind a request to a separate blocking backend, then returns the response from
/// `origin`.
fn send_through_queue(origin: SocketAddr, location: &str, request: &Request) -> testbed::Response {
    let (backend, latch) = Backend::start_blocking();
    let server = format!(
        "location /hold {{ origin_limit zone=slot; proxy_pass http://{}; }}
         location /kind {{ {location} }}",
        backend.addr()
    );
    let gate = format!("{SINGLE_SLOT_GATE} keepalive 2;");
    let nginx = build_gate_config(origin, &gate, &server).workers(1).start();
    // The second iteration resumes on a keepalive connection.
    let queue_and_read = |_| {
        latch.close();
        let mut slot_holder = send_held_request(&nginx, &backend, &Request::get("/hold"));
        let mut waiter = enqueue_request(&nginx, request);
        latch.open();
        slot_holder.read();
        waiter.read()
    };
    let [first_response, second_response] = [1, 2].map(queue_and_read);
    assert_eq!(
        [get_outcome(&first_response), get_outcome(&second_response)],
        [(200, "delayed"); 2]
    );
    second_response
}

/// Starts nginx without the module. It responds with `$server_protocol` and `$connection_requests`.
fn start_plain_origin(listen_parameters: &str) -> Nginx {
    let return_directive = "return 200 '$server_protocol $connection_requests';";
    let server = format!("server {{ listen @ADDR@ {listen_parameters}; {return_directive} }}");
    Config::new(server).without_module().start()
}

#[test]
fn resumes_queued_request_on_tls_keepalive_connection() {
    let certificates = Certificates::generate();
    let (cert, key) = (certificates.cert.display(), certificates.key.display());
    let origin = start_plain_origin(&format!(
        "ssl; ssl_certificate {cert}; ssl_certificate_key {key}"
    ));
    let location =
        "proxy_pass https://origin; proxy_http_version 1.1; proxy_set_header Connection '';";
    let response = send_through_queue(origin.addr(), location, &Request::get("/kind"));
    assert_eq!(response.text(), "HTTP/1.1 2");
}

#[test]
fn resumes_queued_grpc_request() {
    let origin = start_plain_origin("http2");
    let response = send_through_queue(origin.addr(), "grpc_pass origin;", &Request::get("/kind"));
    assert_eq!(response.text(), "HTTP/2.0 2");
}

/// Responds to one FastCGI request with the request body.
fn echo_fastcgi(mut stream: TcpStream) -> io::Result<()> {
    const END_REQUEST: u8 = 3;
    const STDIN: u8 = 5;
    const STDOUT: u8 = 6;
    let mut reply = b"Status: 200\r\n\r\n".to_vec();
    loop {
        let mut record_header = [0; 8];
        stream.read_exact(&mut record_header)?;
        let length = usize::from(u16::from_be_bytes([record_header[4], record_header[5]]));
        let mut content = vec![0; length + usize::from(record_header[6])];
        stream.read_exact(&mut content)?;
        match (record_header[1], length) {
            (STDIN, 0) => break,
            (STDIN, _) => reply.extend(&content[..length]),
            _ => {}
        }
    }
    for (record_type, content) in [(STDOUT, &reply[..]), (STDOUT, &[]), (END_REQUEST, &[0; 8])] {
        stream.write_all(
            &[
                &[1, record_type, 0, 1, 0, content.len() as u8, 0, 0],
                content,
            ]
            .concat(),
        )?;
    }
    Ok(())
}

/// Responds to one uwsgi request with its 4-byte body.
fn echo_uwsgi(mut stream: TcpStream) -> io::Result<()> {
    let mut packet_header = [0; 4];
    stream.read_exact(&mut packet_header)?;
    let variables_length = u16::from_le_bytes([packet_header[1], packet_header[2]]);
    echo_body_after_prefix(stream, variables_length.into(), "HTTP/1.1 200 OK")
}

/// Responds to one SCGI request with its 4-byte body. The headers are encoded as a netstring.
fn echo_scgi(mut stream: TcpStream) -> io::Result<()> {
    let (mut length, mut byte) = (0, [0]);
    while stream.read(&mut byte)? == 1 && byte != *b":" {
        length = length * 10 + usize::from(byte[0] - b'0');
    }
    echo_body_after_prefix(stream, length + ",".len(), "Status: 200")
}

fn echo_body_after_prefix(
    mut stream: TcpStream,
    prefix_length: usize,
    status: &str,
) -> io::Result<()> {
    let mut buffer = vec![0; prefix_length + 4];
    stream.read_exact(&mut buffer)?;
    stream.write_all(&[status.as_bytes(), b"\r\n\r\n", &buffer[prefix_length..]].concat())
}

#[test]
fn resumes_queued_fastcgi_request() {
    assert_echoes_request_body("fastcgi_pass origin;", echo_fastcgi);
}

#[test]
fn resumes_queued_uwsgi_request() {
    assert_echoes_request_body("uwsgi_pass origin;", echo_uwsgi);
}

#[test]
fn resumes_queued_scgi_request() {
    assert_echoes_request_body("scgi_pass origin;", echo_scgi);
}

#[test]
fn applies_priority_and_backoff_to_uwsgi_and_scgi() {
    for pass_directive in ["uwsgi_pass", "scgi_pass"] {
        let listener = TcpListener::bind((Ipv4Addr::LOCALHOST, 0)).unwrap();
        let gate = "origin_limit zone=slot; origin_limit_backoff zone=slot;
                    origin_limit_queue 5 timeout=30s priority=$arg_p;";
        let location = format!("location /kind {{ {pass_directive} origin; }}");
        let nginx = build_gate_config(listener.local_addr().unwrap(), gate, &location).start();
        let respond_with_status = |mut fetch: TcpStream, status_line: &str| {
            assert!(fetch.read(&mut [0; 4096]).unwrap() > 0);
            write!(fetch, "Status: {status_line}\r\nContent-Length: 0\r\n\r\n").unwrap();
        };
        let mut slot_holder = nginx.connect();
        slot_holder.write(&Request::get("/kind"));
        let held_fetch = listener.accept().unwrap().0;
        let [mut low_priority, mut high_priority] =
            ["/kind?p=0", "/kind?p=9"].map(|path| enqueue_request(&nginx, &Request::get(path)));
        respond_with_status(held_fetch, "200");
        respond_with_status(listener.accept().unwrap().0, "429\r\nRetry-After: 60");
        assert_eq!(
            get_outcome(&high_priority.read()),
            (429, "delayed"),
            "{pass_directive}"
        );
        assert_eq!(
            get_outcome(&low_priority.read()),
            (503, "exhausted"),
            "{pass_directive}"
        );
    }
}

fn assert_echoes_request_body(location: &str, echo: fn(TcpStream) -> io::Result<()>) {
    let listener = TcpListener::bind((Ipv4Addr::LOCALHOST, 0)).unwrap();
    let origin = listener.local_addr().unwrap();
    thread::spawn(move || listener.incoming().flatten().take(2).try_for_each(echo));
    let response = send_through_queue(origin, location, &Request::post("/kind", "data"));
    assert_eq!(response.text(), "data");
}

#[test]
fn forwards_large_buffered_and_unbuffered_bodies_after_queueing() {
    let server = "client_max_body_size 0;
                  location /streamed { proxy_pass http://origin; proxy_request_buffering off; }";
    let (nginx, backend, latch, _slot_holder) = start_with_slot_held(SINGLE_SLOT_GATE, server);
    let body: Vec<u8> = (0..8_000_000u32).map(|index| (index % 251) as u8).collect();
    thread::scope(|scope| {
        let uploads = ["/buffered", "/streamed"].map(|path| {
            let (nginx, request) = (&nginx, Request::post(path, body.clone()));
            run_and_wait_until_queued(nginx, || scope.spawn(move || nginx.send(&request)))
        });
        latch.open();
        for upload in uploads {
            assert_eq!(get_outcome(&upload.join().unwrap()), (200, "delayed"));
        }
    });
    assert!(
        backend.get_received_requests()[1..]
            .iter()
            .all(|request| request.body == body)
    );
}

#[test]
fn responds_to_partially_sent_upload_on_rejection() {
    let unbuffered_directive = "proxy_request_buffering off;";
    let (nginx, _backend, _latch, _slot_holder) =
        start_with_slot_held("origin_limit zone=slot;", unbuffered_directive);
    let (mut client, request_bytes) = (nginx.connect(), Request::post("/", [0; 5000]).to_bytes());
    client
        .stream()
        .get_mut()
        .write_all(&request_bytes[..2000])
        .unwrap();
    assert_eq!(get_outcome(&client.read()), (503, "exhausted"));
}

#[test]
fn queues_or_rejects_each_http2_stream_independently() {
    let gate = "origin_limit zone=slot; origin_limit_queue 5 timeout=1m;";
    let (nginx, _backend, latch, _slot_holder) = start_with_slot_held(gate, "");
    thread::scope(|scope| {
        let streams = scope.spawn(|| http2::collect_statuses(nginx.addr2(), &Request::get("/"), 8));
        wait_until("3 rejections", || {
            nginx.find_log_lines("limiting fetches").len() == 3
        });
        latch.open();
        assert_eq!(
            streams.join().unwrap(),
            [503, 503, 503, 200, 200, 200, 200, 200]
        );
    });
}

/// Queues a request for `/cached` on stream 1 of a new HTTP/2 connection, and resets the stream.
pub(super) fn enqueue_and_reset_stream(nginx: &Nginx) -> TcpStream {
    let mut socket = TcpStream::connect(nginx.addr2()).unwrap();
    let initial_frames = [
        http2::encode_preface(),
        http2::encode_get_frame(1, "/cached"),
    ]
    .concat();
    run_and_wait_until_queued(nginx, || socket.write_all(&initial_frames).unwrap());
    socket.write_all(&http2::encode_reset_frame(1)).unwrap();
    socket
}

#[test]
fn dequeues_request_on_http2_reset() {
    let (nginx, _backend, _latch, _slot_holder) = start_with_slot_held(SINGLE_SLOT_GATE, "");
    let _connection = enqueue_and_reset_stream(&nginx);
    assert!(wait_for_access_log(&nginx, "/cached").starts_with("499"));
}

#[test]
fn holds_slot_until_websocket_closes() {
    let backend = Backend::start(|request| match request.headers.get("Upgrade") {
        Some(protocol) => BackendResponse::status(101).header("Upgrade", protocol),
        None => BackendResponse::ok(),
    });
    let server = "proxy_http_version 1.1;
                  proxy_set_header Upgrade $http_upgrade; proxy_set_header Connection upgrade;";
    let nginx = build_gate_config(backend.addr(), SINGLE_SLOT_GATE, server).start();
    let upgrade_request = Request::get("/").header("Upgrade", "websocket");
    let mut first_client = nginx.connect();
    assert_eq!(
        get_outcome(&first_client.send(&upgrade_request)),
        (101, "passed")
    );
    let mut second_client = enqueue_request(&nginx, &upgrade_request);
    // The backend also uses HTTP inside the upgraded connection.
    assert_eq!(
        get_outcome(&first_client.send(&Request::get("/inside"))),
        (200, "absent")
    );
    drop(first_client);
    assert_eq!(get_outcome(&second_client.read()), (101, "delayed"));
    assert_eq!(
        get_outcome(&second_client.send(&Request::get("/inside"))),
        (200, "absent")
    );
}
