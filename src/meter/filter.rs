//! Reads a response body, and decides which of its bytes the client receives.

use std::ops::Range;

use super::endpoint::{Api, Endpoint};
use super::events::{EventReader, Framing};
use super::refusal::ApiError;
use super::report::{self, Report};
use super::request::RequestSummary;
use super::usage::Usage;

/// A longer event is never hidden. OpenAI's usage chunk has about 500 bytes.
const MAX_HIDDEN_LENGTH: usize = 1536;
/// Beyond this much text in one event, a stream is charged and cut without waiting for its end.
const MAX_UNCHECKED_TEXT_LENGTH: u64 = 64 * 1024;

/// Part of the output for one chunk of input.
#[derive(Debug, PartialEq, Eq)]
pub enum Segment<'a> {
    /// A range of the chunk. Ranges are ascending, not empty and not adjacent.
    Input(Range<usize>),
    /// Bytes that were withheld from an earlier chunk, or an error event.
    Inserted(&'a [u8]),
}

pub struct ResponseFilter {
    api: Api,
    is_stream: bool,
    hides_usage: bool,
    /// An event has ended generation, so only events with more text may be followed by a cutoff.
    has_finished: bool,
    is_cut: bool,
    is_complete: bool,
    /// Part of the current event has been output, so it cannot be hidden.
    is_event_visible: bool,
    /// The start of an event that may be the usage chunk. A client cannot dispatch an event before
    /// its end, so this delays none.
    withheld: Vec<u8>,
    report: Report,
    reader: EventReader,
}

impl ResponseFilter {
    /// `hides_usage` removes OpenAI's usage chunk. Returns `None` if the endpoint reports no usage.
    pub fn new(request: &RequestSummary, hides_usage: bool) -> Option<Self> {
        let (Endpoint::Generation(api) | Endpoint::Embedding(api)) = request.endpoint else {
            return None;
        };
        Some(Self {
            api,
            is_stream: request.is_stream,
            hides_usage,
            has_finished: false,
            is_cut: false,
            is_complete: false,
            is_event_visible: false,
            withheld: Vec::new(),
            report: Report::new(request.endpoint, request.reservation.input),
            reader: EventReader::new(report::get_schema(api)),
        })
    }

    /// Passes the client's bytes for `chunk` to `output`.
    ///
    /// In a stream, `check_usage` is called between events with the usage so far. If it returns an
    /// error, that is output as an event, and all further input is discarded.
    pub fn process<'e>(
        &mut self,
        chunk: &[u8],
        mut check_usage: impl FnMut(&Usage) -> Option<ApiError<'e>>,
        mut output: impl FnMut(Segment),
    ) {
        // `chunk[pending_start..index]` is visible, and has not been output yet.
        let (mut pending_start, mut index) = (0, 0);
        while index < chunk.len() && !self.is_cut {
            let event_start = index;
            let length = self.reader.read_event(&chunk[index..], &mut self.report);
            index = length.map_or(chunk.len(), |length| index + length);
            let framing = self.reader.get_framing();
            let may_hide = self.hides_usage
                && framing == Framing::ServerSentEvents
                && !(self.is_event_visible || self.report.event.has_choice)
                && self.withheld.len() + (index - event_start) <= MAX_HIDDEN_LENGTH;
            if may_hide && (length.is_none() || self.report.event.has_counts) {
                output_range(pending_start..event_start, &mut output);
                pending_start = index;
                match length {
                    Some(_) => self.withheld.clear(),
                    None => self.withhold(&chunk[event_start..]),
                }
            } else {
                self.flush(&mut output);
                self.is_event_visible = length.is_none();
            }
            let is_interruptible = match length {
                Some(_) => self.end_event(),
                None => self.report.event.text_length > MAX_UNCHECKED_TEXT_LENGTH,
            };
            if is_interruptible
                && (self.is_stream || framing == Framing::ServerSentEvents)
                && let Some(error) = check_usage(&self.report.get_usage())
            {
                output_range(pending_start..index, &mut output);
                if length.is_none() {
                    output(Segment::Inserted(b"\n\n"));
                }
                let event = error.format_event(self.api, framing, self.report.next_sequence_number);
                output(Segment::Inserted(event.as_bytes()));
                (self.is_cut, pending_start) = (true, index);
            }
        }
        output_range(pending_start..index, &mut output);
    }

    /// Ends the body: outputs any withheld bytes, and counts an event that has no terminator.
    pub fn finish(&mut self, mut output: impl FnMut(Segment)) {
        self.flush(&mut output);
        self.report.end_event();
        self.is_complete = true;
    }

    /// Returns the usage so far: reported where possible, and otherwise estimated.
    pub fn get_usage(&self) -> Usage {
        self.report.get_usage()
    }

    pub fn has_reported_usage(&self) -> bool {
        self.report.has_counts()
    }

    /// Whether [`Self::finish`] has been called.
    pub fn is_complete(&self) -> bool {
        self.is_complete
    }

    pub fn is_cut(&self) -> bool {
        self.is_cut
    }

    /// Returns false if the event belongs to the end of a complete response.
    fn end_event(&mut self) -> bool {
        let event = self.report.end_event();
        // Responses has no finish reason, and reports usage only in its last event.
        let is_last = event.has_finish || event.has_counts && self.api == Api::Responses;
        self.has_finished |= is_last;
        !is_last && (event.text_length > 0 || !self.has_finished)
    }

    fn withhold(&mut self, bytes: &[u8]) {
        self.withheld.reserve_exact(bytes.len());
        self.withheld.extend_from_slice(bytes);
    }

    #[inline]
    fn flush(&mut self, output: &mut impl FnMut(Segment)) {
        if !self.withheld.is_empty() {
            output(Segment::Inserted(&self.withheld));
            self.withheld.clear();
        }
    }
}

#[inline]
fn output_range(range: Range<usize>, output: &mut impl FnMut(Segment)) {
    if !range.is_empty() {
        output(Segment::Input(range));
    }
}
