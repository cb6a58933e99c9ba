//! Encodings that all scripts share. A number is a little-endian `f64`, Lua's number type.

/// Builds a lazily hashed script from `preamble.lua` and the given string literals.
macro_rules! define_script {
    ($($source:expr),+ $(,)?) => {
        std::sync::LazyLock::new(|| {
            $crate::fleet::message::Script::new(concat!(
                include_str!(concat!(env!("CARGO_MANIFEST_DIR"), "/src/fleet/scripts/preamble.lua")),
                $($source),+
            ))
        })
    };
}
pub(crate) use define_script;

pub fn write_numbers<const N: usize>(bytes: &mut Vec<u8>, numbers: [u64; N]) {
    let encoded = numbers.map(|number| (number as f64).to_le_bytes());
    bytes.extend_from_slice(encoded.as_flattened());
}

/// Returns the first `N` numbers of `bytes`, and the remaining bytes.
pub fn read_numbers<const N: usize>(bytes: &[u8]) -> Option<([u64; N], &[u8])> {
    let (head, rest) = bytes.split_at_checked(N * 8)?;
    let read_number = |index: usize| f64::from_le_bytes(head.as_chunks().0[index]) as u64;
    Some((std::array::from_fn(read_number), rest))
}

/// One operation's part of a reply from `dispatch.lua`.
pub struct Frame<'r> {
    pub payload: &'r [u8],
    pub is_out_of_memory: bool,
}

pub fn split_frames(mut reply: &[u8]) -> impl Iterator<Item = Frame<'_>> {
    std::iter::from_fn(move || {
        let (&[length @ .., flag], rest) = reply.split_first_chunk::<5>()?;
        let payload;
        (payload, reply) = rest.split_at_checked(u32::from_le_bytes(length) as usize)?;
        Some(Frame {
            payload,
            is_out_of_memory: flag != 0,
        })
    })
}
