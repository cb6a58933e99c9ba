//! Parses the CSV file of `origin-limit import`.

use std::fmt;

use csv::{ByteRecord, ReaderBuilder};
use jiff::Timestamp;
use serde::Serialize;

use crate::admin::spreadsheet::{is_rounded_number, parse_integer, unescape_formulas};

const DELIMITERS: [u8; 4] = *b",;\t|";
/// The header must be among this many non-empty lines. The lines above it are ignored.
const MAX_TITLE_ROW_COUNT: usize = 20;
const COLUMN_NAMES: [&str; 8] = [
    "key", "id", "used", "label", "limit", "credit", "anchor", "end",
];
/// The maximum size of a field. It bounds a row's JSON to one API request.
const MAX_FIELD_BYTES: usize = 4 << 10;

/// One element of `rows` in the API's `set_usage`.
#[derive(Debug, PartialEq, Serialize)]
pub struct ImportRow {
    #[serde(skip)]
    pub line: u64,
    key: Option<String>,
    id: Option<String>,
    used: u64,
    label: Option<String>,
    quota: Option<u64>,
    credit: Option<u64>,
    anchor: Option<u64>,
    end: Option<Timestamp>,
}

/// `message` never contains a key.
#[derive(Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct RowError {
    pub line: u64,
    pub message: String,
}

impl fmt::Display for RowError {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        write!(formatter, "line {}: {}", self.line, self.message)
    }
}

struct Header {
    delimiter: u8,
    line: u64,
    /// In lower case.
    names: Vec<String>,
}

/// Returns the valid rows of `bytes`, and an error for each other row.
pub fn parse_rows(bytes: &[u8]) -> Result<(Vec<ImportRow>, Vec<RowError>), String> {
    let header = find_header(bytes)?;
    let (mut rows, mut errors) = (Vec::new(), Vec::new());
    for (line, record) in iter_records(bytes, header.delimiter) {
        if line > header.line {
            match header.parse_row(line, &record) {
                Ok(row) => rows.push(row),
                Err(message) => errors.push(RowError { line, message }),
            }
        }
    }
    if let Some(ImportRow { line, .. }) = rows.pop_if(|row| row.is_total()) {
        let message = "the last row is a total and not a key: delete it".to_owned();
        errors.push(RowError { line, message });
    }
    Ok((rows, errors))
}

/// Yields each record that has a non-blank field, with the number of its first line.
fn iter_records(bytes: &[u8], delimiter: u8) -> impl Iterator<Item = (u64, ByteRecord)> {
    let reader = ReaderBuilder::new()
        .delimiter(delimiter)
        .has_headers(false)
        .flexible(true)
        .trim(csv::Trim::All)
        .from_reader(bytes);
    // A record's position precedes the line terminators before it, and `line()` counts only LF.
    let (mut offset, mut line) = (0, 1);
    let add_line_number = move |record: ByteRecord| {
        let position = record
            .position()
            .map_or(0, |position| position.byte() as usize);
        while let Some(&byte) = bytes.get(offset)
            && (offset < position || b"\r\n".contains(&byte))
        {
            offset += 1;
            line += u64::from(byte == b'\n' || byte == b'\r' && bytes.get(offset) != Some(&b'\n'));
        }
        (line, record)
    };
    (reader.into_byte_records())
        .map(|record| record.expect("a flexible reader of a slice has no errors"))
        .filter(|record| !record.as_slice().is_empty())
        .map(add_line_number)
}

fn find_header(bytes: &[u8]) -> Result<Header, String> {
    let iter_candidates = |delimiter| {
        let records = iter_records(bytes, delimiter).take(MAX_TITLE_ROW_COUNT);
        records.map(move |(line, record)| Header {
            delimiter,
            line,
            names: Vec::from_iter(
                (record.iter()).map(|name| String::from_utf8_lossy(name).trim().to_lowercase()),
            ),
        })
    };
    let count_columns =
        |header: &Header, name: &str| header.names.iter().filter(|other| *other == name).count();
    let header = (DELIMITERS.into_iter().flat_map(iter_candidates))
        .find(|header| {
            count_columns(header, "used") > 0
                && count_columns(header, "key") + count_columns(header, "id") > 0
        })
        .ok_or("there is no header: the file must be CSV, with a column named key or id and a column named used")?;
    match COLUMN_NAMES
        .iter()
        .find(|name| count_columns(&header, name) > 1)
    {
        Some(name) => Err(format!(
            "line {}: several columns are named {name}",
            header.line
        )),
        None => Ok(header),
    }
}

impl Header {
    fn parse_row(&self, line: u64, record: &ByteRecord) -> Result<ImportRow, String> {
        let column_count = self
            .names
            .iter()
            .rposition(|name| !name.is_empty())
            .map_or(0, |index| index + 1);
        if record
            .iter()
            .skip(column_count)
            .any(|field| !field.is_empty())
        {
            return Err(format!(
                "the row has more fields than the header's {column_count}: quote a value that contains {:?}",
                char::from(self.delimiter)
            ));
        }
        let key = self.get_text(record, "key")?;
        let id = self.get_text(record, "id")?.filter(|_| key.is_none());
        match key.or(id) {
            None => return Err("the row has neither a key nor an id".to_owned()),
            Some(text) if is_rounded_number(text) => {
                return Err("a spreadsheet has rounded the key or id to a number such as 1.23E+15: format the column as text".to_owned());
            }
            Some(_) => {}
        }
        let parse_end = |text: &str| {
            text.parse().map_err(|_| "end must be a time such as 2027-02-01T00:00:00Z: correct it, or delete the column")
        };
        let is_unlimited = |text: &str| text.eq_ignore_ascii_case("unlimited");
        Ok(ImportRow {
            line,
            key: key.map(str::to_owned),
            id: id.map(str::to_owned),
            used: self
                .get_integer(record, "used")?
                .ok_or("used is empty: write 0 for no usage")?,
            label: self.get_text(record, "label")?.map(unescape_formulas),
            quota: match self.get_text(record, "limit")?.is_some_and(is_unlimited) {
                true => None,
                false => self.get_integer(record, "limit")?,
            },
            credit: self.get_integer(record, "credit")?,
            anchor: self.get_integer(record, "anchor")?,
            end: self.get_text(record, "end")?.map(parse_end).transpose()?,
        })
    }

    /// Returns `None` if the column `name` is absent or the field is empty.
    fn get_text<'r>(&self, record: &'r ByteRecord, name: &str) -> Result<Option<&'r str>, String> {
        let index = self.names.iter().position(|other| other == name);
        let field = index
            .and_then(|index| record.get(index))
            .unwrap_or_default();
        if field.len() > MAX_FIELD_BYTES || field.iter().any(|byte| b"\r\n".contains(byte)) {
            return Err(format!(
                "{name} spans several lines or is over {} KiB: check for an unclosed quote",
                MAX_FIELD_BYTES >> 10
            ));
        }
        let text = str::from_utf8(field)
            .map_err(|_| format!("{name} is not valid UTF-8: save the file as \"CSV UTF-8\""))?;
        Ok(Some(text.trim()).filter(|text| !text.is_empty()))
    }

    fn get_integer(&self, record: &ByteRecord, name: &str) -> Result<Option<u64>, String> {
        let parse = |text: &str| {
            parse_integer(text, self.delimiter == b',').ok_or_else(|| {
                // Print `text` only if it is numeric: with shifted columns, it could be a key.
                let is_numeric = text.len() <= 15 && text.chars().all(|character| "0123456789.,+-E%$ ".contains(character));
                let value = if is_numeric { text } else { "not a number" };
                format!("{name} is {value}: write a whole number that is not negative, with digits only, such as 1200")
            })
        };
        self.get_text(record, name)?.map(parse).transpose()
    }
}

impl ImportRow {
    fn is_total(&self) -> bool {
        let name = self.key.as_deref().unwrap_or_default().to_lowercase();
        ["total", "totals", "grand total", "sum"].contains(&name.trim_end_matches(':'))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn parse_usage(text: &str) -> Vec<(u64, String, u64)> {
        let (rows, errors) = parse_rows(text.as_bytes()).unwrap();
        assert_eq!(errors, [], "{text:?}");
        Vec::from_iter((rows.into_iter()).map(|row| (row.line, row.key.unwrap(), row.used)))
    }

    #[test]
    fn reads_spreadsheet_dialects_with_line_numbers() {
        for (text, [first_line, second_line]) in [
            ("key,used\na,1200\nb é,0", [2, 3]),
            ("key,used\r\na,\"1,200\"\r\n\r\n,\r\nb é,0.00\r\n", [2, 5]),
            ("key,used\ra,1200\r\rb é,0\r", [2, 4]),
            (
                "sep=;\nUsed; Key ;note;\n1 200;a;\"x\ny\";\n0,0;b é\u{a0}\n",
                [3, 5],
            ),
            (
                "Usage, January\n\n\tKEY\tUSED\n\ta\t1200\n\tb é\t0\n",
                [4, 5],
            ),
        ] {
            let expected_rows = [
                (first_line, "a".to_owned(), 1200),
                (second_line, "b é".to_owned(), 0),
            ];
            assert_eq!(parse_usage(text), expected_rows, "{text:?}");
        }
    }

    #[test]
    fn reports_each_invalid_row_without_its_key() {
        for (row, expected_message) in [
            (&b"s3cret,1,200,,x"[..], "more fields"),
            (b"s3cret", "used is empty"),
            (b",5", "neither a key nor an id"),
            (b"5,s3cret", "used is not a number"),
            (b"s3cret,-5", "used is -5"),
            (b"s3cret,1.200", "used is 1.200"),
            (b"s3cret,1.2E+11", "used is 1.2E+11"),
            (b"4.11111E+15,5", "format the column as text"),
            (b"s3cret\xe9,5", "CSV UTF-8"),
            (b"\"s3cret,5\nb,6", "unclosed quote"),
            (b"s3cret,5,01/02/2027", "end must be a time"),
            (b"Total,1", "is a total"),
        ] {
            let (rows, errors) = parse_rows(&[b"key,used,end\na,1\n", row].concat()).unwrap();
            let [RowError { line: 3, message }] = &errors[..] else {
                panic!("{expected_message}: {errors:?}");
            };
            assert!(
                message.contains(expected_message) && !message.contains("s3cret"),
                "{message}"
            );
            assert_eq!(rows.len(), 1);
        }
    }

    #[test]
    fn requires_one_unambiguous_header() {
        for (text, expected_message) in [
            ("", "there is no header"),
            ("a,1\nb,2\n", "there is no header"),
            (
                "\nkey,used,Used\n",
                "line 2: several columns are named used",
            ),
        ] {
            let message = parse_rows(text.as_bytes()).unwrap_err();
            assert!(message.contains(expected_message), "{message}");
        }
    }
}
