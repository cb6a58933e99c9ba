//! The gate's hooks around an upstream's balancer.
//!
//! `peer.data` is left unchanged, because the balancer's other callbacks and Lua's API read it.

use std::cell::Cell;
use std::ffi::c_void;

use nginx_sys::*;

use super::client::GateClient;
use super::keepalive::{ol_bypass_keepalive_cache, was_connection_stale};
use super::peer::{Balancer, Peer, ReportState};
use crate::admission::gate::Step;
use crate::nginx::conf::main_conf::MainConf;
use crate::nginx::conf::server::ServerConf;
use crate::nginx::http::{meter, refusal};
use crate::nginx::sys::accessors::{ol_has_client_disconnected, ol_was_request_sent};
use crate::nginx::sys::log::catch_panic;
use crate::nginx::sys::parking::ParkedRequest;
use crate::nginx::sys::request::{Request, has_header_name};
use crate::nginx::sys::status::{CLIENT_CLOSED_REQUEST, DONE, ERROR, INTERNAL_SERVER_ERROR, OK};

/// Reports the response header and removes the load headers. Called from the header filter of a
/// request with an upstream: the body may stream for hours, but the header describes the backend's
/// current state.
pub fn handle_response_header(request: Request) {
    let Some(load_headers) = MainConf::current().and_then(|main_conf| main_conf.load_headers.get())
    else {
        return;
    };
    // SAFETY: the request is live.
    if let Some(peer) = unsafe { Peer::find((*request.as_ptr()).upstream) } {
        peer.report_attempt(None);
    }
    // A cache hit has no upstream that names its load header, so all configured names are removed.
    // Headers from `add_header` have hash 1, and are kept.
    for name in load_headers {
        request.remove_headers(|header| header.hash != 1 && has_header_name(header, name));
    }
}

pub unsafe extern "C" fn init_peer(
    raw_request: *mut ngx_http_request_t,
    upstream: *mut ngx_http_upstream_srv_conf_t,
) -> ngx_int_t {
    // SAFETY: nginx passes a live request with an upstream, and the block that has this hook.
    unsafe {
        let Some(upstream) =
            ServerConf::from_upstream(upstream).and_then(|conf| conf.upstream.get())
        else {
            return ERROR;
        };
        let activate_meter = || meter::activate_at_gate(Request::from_raw(raw_request));
        if upstream.has_meter && !catch_panic(false, activate_meter) {
            return ERROR;
        }
        let raw_upstream = (*raw_request).upstream;
        let peer = Peer {
            client: GateClient::new(Request::from_raw(raw_request), upstream),
            upstream: raw_upstream,
            balancer: Cell::new(None),
            reinit_request: (*raw_upstream).reinit_request,
            finalize_request: (*raw_upstream).finalize_request,
            resuming_request: Cell::new(None),
            report_state: Cell::new(ReportState::Done),
        };
        if peer.store_in_pool().is_none() {
            return ERROR;
        }
        (*raw_upstream).reinit_request = Some(reinit_request);
        (*raw_upstream).finalize_request = Some(finalize_request);
        (*raw_upstream).peer.get = Some(get_peer);
        (*raw_upstream).peer.free = Some(free_peer);
    }
    OK
}

/// Initializes the balancer lazily, because it finds no live server if the addresses of a `server
/// ... resolve` change after its initialization. Returns `None` if initialization fails.
fn get_or_init_balancer(peer: &Peer) -> Option<Balancer> {
    if peer.balancer.get().is_none() {
        let (raw_upstream, init_balancer) = (peer.upstream, peer.client.upstream.init_balancer?);
        // SAFETY: the request is live, and these are the arguments that nginx passed to the init
        // hook.
        unsafe {
            (*raw_upstream).peer.free = None;
            if init_balancer(peer.client.request.as_ptr(), (*raw_upstream).upstream) != OK {
                return None;
            }
            // nginx applied `next_upstream_tries` before the balancer had set `peer.tries`.
            if let max_tries @ 1.. = (*(*raw_upstream).conf).next_upstream_tries {
                (*raw_upstream).peer.tries = (*raw_upstream).peer.tries.min(max_tries);
            }
            peer.balancer.set(Some(Balancer {
                get: (*raw_upstream).peer.get.replace(get_peer),
                free: (*raw_upstream).peer.free.replace(free_peer),
            }));
        }
    }
    peer.balancer.get()
}

unsafe extern "C" fn get_peer(
    peer_connection: *mut ngx_peer_connection_t,
    _: *mut c_void,
) -> ngx_int_t {
    // SAFETY: `peer_connection` belongs to a request whose `Peer` was initialized.
    let Some(peer) = (unsafe { Peer::from_connection(peer_connection) }) else {
        return ERROR;
    };
    let client = &peer.client;
    let is_free_retry = client.is_interrupted();
    if let Some(parked) = peer.resuming_request.take() {
        parked.restore_retry_settings();
    } else if !matches!(catch_panic(Step::Send, || client.begin_fetch()), Step::Send) {
        let owner = std::ptr::from_ref(peer).cast();
        client.parked.set(ParkedRequest::new(
            client.request,
            owner,
            Some(handle_wakeup),
        ));
        if client.parked.get().is_some() {
            return ParkedRequest::GET_PEER_CODE;
        }
        catch_panic((), || client.end_fetch(false));
        return ERROR;
    }

    let balancer_get = get_or_init_balancer(peer).and_then(|balancer| balancer.get);
    // SAFETY: the balancer is initialized, and these are the arguments that nginx would pass to it.
    let mut code = balancer_get.map_or(ERROR, |balancer_get| unsafe {
        balancer_get(peer_connection, (*peer_connection).data)
    });
    // The other cached connections may be stale too, so the free retry opens a new one.
    if is_free_retry {
        // SAFETY: `code` is the balancer's result for `peer_connection`.
        code = unsafe { ol_bypass_keepalive_cache(peer_connection, code) };
    }
    if matches!(code, OK | DONE | ParkedRequest::GET_PEER_CODE) {
        if client.upstream.reads_responses() {
            peer.report_state.set(ReportState::AwaitingHeader);
        }
        catch_panic((), || client.report_start());
    } else {
        // nginx does not call `free_peer` if no server was selected.
        catch_panic((), || match is_free_retry {
            true => end_unretried_attempt(peer),
            false => client.end_fetch(false),
        });
    }
    code
}

unsafe extern "C" fn free_peer(
    peer_connection: *mut ngx_peer_connection_t,
    data: *mut c_void,
    state: ngx_uint_t,
) {
    // SAFETY: `peer_connection` belongs to a request whose `Peer` was initialized.
    let Some(peer) = (unsafe { Peer::from_connection(peer_connection) }) else {
        return;
    };
    if let Some(parked) = peer.client.parked.take() {
        parked.unpark();
        if parked.is_resuming() {
            peer.resuming_request.set(Some(parked));
        } else {
            catch_panic((), || peer.client.end_fetch(false));
        }
        return;
    }
    // SAFETY: the request is live, and nginx's arguments are forwarded unchanged to the balancer.
    unsafe {
        let has_failed = state & NGX_PEER_FAILED as ngx_uint_t != 0;
        let was_stale = has_failed && was_connection_stale(peer.upstream);
        catch_panic((), || {
            if !(was_stale && peer.client.try_grant_free_retry()) {
                peer.report_attempt(Some(has_failed));
                peer.report_trailers();
                peer.client.end_fetch(ol_was_request_sent(peer.upstream));
            }
        });
        if let Some(balancer_free) = peer.balancer.get().and_then(|balancer| balancer.free) {
            balancer_free(peer_connection, data, state);
        }
    }
}

/// Runs just before the cached response's header replaces that of a 304 or an error response.
unsafe extern "C" fn reinit_request(raw_request: *mut ngx_http_request_t) -> ngx_int_t {
    // SAFETY: nginx passes a request whose `Peer` was initialized.
    unsafe {
        let Some(peer) = Peer::find((*raw_request).upstream) else {
            return ERROR;
        };
        catch_panic((), || peer.report_attempt(None));
        peer.reinit_request
            .map_or(OK, |original_reinit| original_reinit(raw_request))
    }
}

/// Charges an attempt whose free retry was not sent, as for a POST, and reports it as a failure.
fn end_unretried_attempt(peer: &Peer) {
    peer.report_attempt(Some(true));
    peer.client.end_fetch(true);
}

/// Runs before `free_peer`, so a request that is aborted at the gate is still parked here.
unsafe extern "C" fn finalize_request(raw_request: *mut ngx_http_request_t, code: ngx_int_t) {
    // SAFETY: nginx passes a request whose `Peer` was initialized.
    unsafe {
        let Some(peer) = Peer::find((*raw_request).upstream) else {
            return;
        };
        catch_panic((), || {
            if peer.client.is_interrupted() {
                end_unretried_attempt(peer);
            } else if peer.client.parked.get().is_some() {
                peer.client.schedule_origin_refund();
            }
        });
        if let Some(original_finalize) = peer.finalize_request {
            original_finalize(raw_request, code);
        }
    }
}

/// The only handler that advances a parked request. It runs with no other request on the stack.
unsafe extern "C" fn handle_wakeup(wakeup_event: *mut ngx_event_t) {
    // SAFETY: `owner` is the live request's `Peer`, and is not used after the request is resumed or
    // finalized.
    unsafe {
        let (parked, owner) =
            ParkedRequest::handle_wakeup_event(wakeup_event, Some(handle_client_event));
        let client = &(*owner.cast::<Peer>()).client;
        if ol_has_client_disconnected(client.request.as_ptr()) {
            return parked.finalize_request(|| CLIENT_CLOSED_REQUEST);
        }
        match catch_panic(Step::Send, || client.advance_fetch()) {
            Step::Wait { until } => parked.wake_at(until),
            Step::Send => parked.resume(),
            Step::ServeStale => parked.serve_stale(),
            Step::Refuse(outcome) => {
                let (request, settings) = (client.request, client.upstream.settings);
                parked.finalize_request(|| {
                    catch_panic(INTERNAL_SERVER_ERROR, || {
                        refusal::send_refusal(request, &outcome, settings)
                    })
                });
            }
        }
    }
}

/// Finalizes a parked request whose client has disconnected. nginx's own handler would continue a
/// cacheable fetch after an HTTP/2 stream reset.
unsafe extern "C" fn handle_client_event(raw_request: *mut ngx_http_request_t) {
    // SAFETY: nginx passes a live request, which is not used after either call.
    unsafe {
        let Some(parked) =
            Peer::find((*raw_request).upstream).and_then(|peer| peer.client.parked.get())
        else {
            return;
        };
        if ol_has_client_disconnected(raw_request) {
            parked.finalize_request(|| CLIENT_CLOSED_REQUEST);
        } else if let Some(handler) = parked.original_read_handler() {
            handler(raw_request);
        }
    }
}
