//! Scans the request body, and edits the request so that its response reports usage.

use std::cell::{Cell, RefCell};

use nginx_sys::*;

use super::state::Metering;
use crate::limiter::{MINUTE, Millis};
use crate::meter::{Api, Endpoint, Exchange, Price, PriceTable, RequestScanner, Usage};
use crate::nginx::conf::main_conf::MainConf;
use crate::nginx::conf::scope::Scope;
use crate::nginx::sys::output::ol_detach_accept_encoding;
use crate::nginx::sys::request::{Request, has_header_name, iter_headers, to_ngx_str};
use crate::nginx::sys::status::OK;
use crate::nginx::sys::{body, process};

thread_local! {
    static NEXT_PRICE_WARNING_AT: Cell<Millis> = const { Cell::new(0) };
}

fn get_path(request: &Request) -> &[u8] {
    // SAFETY: the request is live, and its URI is in its pool.
    unsafe { (*request.as_ptr()).uri.as_bytes() }
}

/// Returns the API of a client whose path is not recognized, from the headers that its SDK sends.
pub(super) fn infer_api(request: &Request) -> Api {
    [
        ("anthropic-version", Api::Anthropic),
        ("x-goog-api-key", Api::Gemini),
    ]
    .into_iter()
    .find(|(name, _)| request.find_header(name).is_some())
    .map_or(Api::Completions, |(_, api)| api)
}

pub(super) fn classify_request(request: &Request) -> Endpoint {
    let is_post = request.method() == NGX_HTTP_POST;
    Endpoint::classify(is_post, get_path(request), || infer_api(request))
}

fn create_scanner(request: &Request) -> RequestScanner {
    RequestScanner::new(classify_request(request), get_path(request))
}

/// Makes the request body filter scan the unread body as it arrives, which saves reading it back
/// from its temporary file.
pub fn scan_upload(request: Request) {
    let placeholder = Exchange::new(create_scanner(&request).finish());
    if let Some(metering) = Metering::attach(&request, placeholder) {
        metering.borrow_mut().upload = Some(create_scanner(&request).into());
    }
}

/// Returns the state of the main `request`, which summarizes the body at the first call.
fn scan_body(request: &Request) -> Option<&RefCell<Metering>> {
    let Some(metering) = Metering::find(request) else {
        return Metering::attach(request, summarize_body(request, None));
    };
    let mut state = metering.try_borrow_mut().ok()?;
    if let Some(upload) = state.upload.take() {
        state.exchange = summarize_body(request, Some(*upload));
    }
    Some(metering)
}

/// `upload` is used unless another request body filter has changed the body's length.
fn summarize_body(request: &Request, upload: Option<RequestScanner>) -> Exchange {
    // SAFETY: the request is live.
    let length = unsafe { (*request.as_ptr()).headers_in.content_length_n };
    let length = length.try_into().unwrap_or(0);
    let scanner = upload
        .filter(|scanner| scanner.scanned_length() == length)
        .unwrap_or_else(|| {
            let mut scanner = create_scanner(request);
            if !body::is_available(*request)
                || body::for_each_chunk(*request, |chunk| scanner.scan(chunk)).is_err()
            {
                scanner.set_unreadable(length);
            }
            scanner
        });
    Exchange::new(scanner.finish())
}

/// Starts metering the main `request`. Returns false if it is a subrequest or is metered already.
pub fn activate(request: Request) -> bool {
    let Some(metering) = request.is_main().then(|| scan_body(&request)).flatten() else {
        return false;
    };
    let metering = &mut *metering.borrow_mut();
    if std::mem::replace(&mut metering.is_active, true) {
        return false;
    }
    let summary = &metering.exchange.request;
    if let (Some(main_conf), true) = (MainConf::current(), summary.reservation.input > 0) {
        metering.charges.price =
            find_price(&main_conf.zones.meters.prices, &summary.model, request);
    }
    if let Endpoint::Generation(_) | Endpoint::Embedding(_) = summary.endpoint {
        forbid_compression(request);
    }
    if let Some(edit) = summary.usage_edit
        && Scope::from_request(request).settings.requests_usage()
    {
        match body::replace_range(
            request,
            edit.offset,
            edit.removed_length,
            edit.text.as_bytes(),
        ) {
            Ok(()) => metering.hides_usage = true,
            Err(error) => {
                let message = format_args!("origin_limit failed to add include_usage: {error}");
                request.log().write(NGX_LOG_CRIT, message);
            }
        }
    }
    true
}

/// [`activate`] for `peer.init`. nginx has serialized the backend's request by then, so this does
/// it again. Returns false if that fails.
pub fn activate_at_gate(request: Request) -> bool {
    // SAFETY: the request is live and has an upstream, which has sent nothing yet.
    !activate(request)
        || unsafe {
            let (r, u) = (request.as_ptr(), (*request.as_ptr()).upstream);
            let body = (*r).request_body.as_ref();
            (*u).request_bufs = body.map_or(std::ptr::null_mut(), |body| body.bufs);
            (*u).create_request
                .is_some_and(|create_request| create_request(r) == OK)
        }
}

fn find_price(prices: &PriceTable, model: &str, request: Request) -> Price {
    prices.find(model).unwrap_or_else(|| {
        if !prices.is_empty() && process::now() >= NEXT_PRICE_WARNING_AT.get() {
            NEXT_PRICE_WARNING_AT.set(process::now() + MINUTE);
            let message = format_args!(
                "model {model:?} has no origin_limit_price, so the highest prices apply"
            );
            request.log().write(NGX_LOG_ERR, message);
        }
        prices.highest()
    })
}

/// Asks the backend for an uncompressed response. nginx's `gzip` can still compress it.
fn forbid_compression(request: Request) {
    // SAFETY: the request is live, and its header list is not aliased.
    unsafe {
        ol_detach_accept_encoding(request.as_ptr());
        iter_headers(&raw mut (*request.as_ptr()).headers_in.headers)
            .filter(|header| has_header_name(header, "Accept-Encoding"))
            .for_each(|header| header.value = to_ngx_str(b"identity"));
    }
}

/// Returns `$origin_limit_model`, which is unset until the body has been read.
pub fn get_model(request: &Request) -> Option<&[u8]> {
    let main = request.main();
    let metering = match Metering::find(&main) {
        _ if body::is_available(main) => scan_body(&main),
        metering => metering,
    };
    request.concat_in_pool(&[metering?
        .try_borrow()
        .ok()?
        .exchange
        .request
        .model
        .as_bytes()])
}

/// Returns the usage that the request is charged for if it ends now.
pub fn get_usage(request: &Request) -> Option<Usage> {
    let metering = Metering::find(request)?.try_borrow().ok()?;
    let exchange = &metering.exchange;
    let usage = exchange.get_final_usage(request.has_sent_to_upstream());
    (metering.is_active).then(|| usage.unwrap_or(exchange.request.reservation))
}
