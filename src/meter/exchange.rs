//! Decides the usage that a request is charged for, from its request and its response.

use super::endpoint::Endpoint;
use super::filter::ResponseFilter;
use super::request::RequestSummary;
use super::usage::{BYTES_PER_TOKEN, Usage};

#[expect(clippy::large_enum_variant, reason = "most responses are scanned")]
enum Response {
    /// No header has been sent.
    Pending,
    Failed,
    /// A success whose body cannot be read.
    Opaque,
    Scanned(ResponseFilter),
}

pub struct Exchange {
    pub request: RequestSummary,
    response: Response,
}

impl Exchange {
    pub fn new(request: RequestSummary) -> Self {
        let response = Response::Pending;
        Self { request, response }
    }

    /// Raises the input estimate of an unreadable body, whose length may be unknown at admission.
    pub fn set_received_length(&mut self, length: u64) {
        let request = &mut self.request;
        if request.is_unreadable
            && matches!(
                request.endpoint,
                Endpoint::Generation(_) | Endpoint::Embedding(_)
            )
        {
            request.reservation.input = request.reservation.input.max(length / BYTES_PER_TOKEN);
        }
    }

    /// `hides_usage` is set if the request was edited to ask for usage.
    pub fn start_response(&mut self, status: u16, is_compressed: bool, hides_usage: bool) {
        self.response = match ResponseFilter::new(&self.request, hides_usage) {
            _ if !(200..300).contains(&status) => Response::Failed,
            Some(filter) if !is_compressed => Response::Scanned(filter),
            _ => Response::Opaque,
        };
    }

    #[inline]
    pub fn get_filter(&mut self) -> Option<&mut ResponseFilter> {
        match &mut self.response {
            Response::Scanned(filter) => Some(filter),
            _ => None,
        }
    }

    pub fn is_successful(&self) -> bool {
        matches!(self.response, Response::Opaque | Response::Scanned(_))
    }

    /// Returns the usage to charge if the request ends now, or `None` if its reservation stays.
    /// `was_forwarded` is set if a backend has received the request.
    pub fn get_final_usage(&self, was_forwarded: bool) -> Option<Usage> {
        let RequestSummary {
            reservation,
            is_background,
            ..
        } = self.request;
        match &self.response {
            _ if matches!(self.request.endpoint, Endpoint::Free(_)) => Some(Usage::default()),
            Response::Pending if was_forwarded && is_background => None,
            Response::Pending if was_forwarded => Some(Usage {
                output: 0,
                ..reservation
            }),
            Response::Pending | Response::Failed => Some(Usage::default()),
            Response::Opaque => None,
            Response::Scanned(filter) => {
                let usage = filter.get_usage();
                let is_unknown_format =
                    filter.is_complete() && !filter.is_cut() && usage.output == 0;
                let is_unfinished_job = is_background && usage.output <= reservation.output;
                let keeps_reservation = is_unknown_format || is_unfinished_job;
                (filter.has_reported_usage() || !keeps_reservation).then_some(usage)
            }
        }
    }
}
