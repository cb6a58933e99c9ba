//! Paces the bytes of a session.

use nginx_sys::ngx_connection_t;

use crate::nginx::pacing::Pacer;
use crate::nginx::sys::client::Client;
use crate::nginx::sys::stream::{ContentHandler, Session};

unsafe extern "C" {
    fn ol_stream_get_upstream(client: *mut ngx_connection_t) -> *mut ngx_connection_t;
}

/// Runs `content_handler`, with the session's flows applied to its connections. The TLS handshake
/// replaces a connection's I/O functions, so they cannot be wrapped earlier.
///
/// # Safety
///
/// The caller does not use `session` afterwards.
pub unsafe fn run_paced_content(session: Session, content_handler: ContentHandler) {
    let connection = session.connection();
    // SAFETY: a pacer is found only while its session is live.
    unsafe {
        if let Some(pacer) = Pacer::find(connection) {
            pacer.wrap_session(ol_stream_get_upstream);
        }
        content_handler(session.as_ptr());
        Pacer::find(connection).map(Pacer::wrap_datagram_upstream);
    }
}
