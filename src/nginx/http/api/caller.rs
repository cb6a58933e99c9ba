//! Determines the origin of a request to the API.

use std::mem::ManuallyDrop;
use std::net::{IpAddr, TcpStream};
use std::os::fd::FromRawFd;
use std::os::unix::net::UnixStream;

use nginx_sys::*;

use crate::api::Caller;
use crate::nginx::sys::request::Request;

pub fn describe_caller(request: &Request) -> Caller<'_> {
    // SAFETY: the request is live.
    unsafe {
        let r = request.as_ptr();
        Caller {
            is_direct: is_local_connection(&*request.connection())
                && request.is_main()
                // Before nginx 1.29.7, HTTP/1.0 is the only sign of a proxy_pass without headers.
                && (*r).http_version > NGX_HTTP_VERSION_10 as ngx_uint_t,
            host: (*r).headers_in.server.as_bytes(),
            headers: request.headers().collect(),
        }
    }
}

/// The realip module replaces nginx's client address but not the socket's peer, so both must be local.
fn is_local_connection(connection: &ngx_connection_t) -> bool {
    // SAFETY: the descriptor is the live connection's, and is not closed here.
    let (tcp, unix) = unsafe {
        (
            ManuallyDrop::new(TcpStream::from_raw_fd(connection.fd)),
            ManuallyDrop::new(UnixStream::from_raw_fd(connection.fd)),
        )
    };
    let is_loopback = |address: IpAddr| address.to_canonical().is_loopback();
    let is_peer_local = tcp
        .peer_addr()
        .map_or(unix.peer_addr().is_ok(), |peer| is_loopback(peer.ip()));
    let client_address = connection.addr_text.to_string();
    let is_client_local =
        client_address.starts_with("unix:") || client_address.parse().is_ok_and(is_loopback);
    is_peer_local && is_client_local && connection.proxy_protocol.is_null()
}
