//! Converts a client address to a key.

use core::fmt::NumBuffer;
use std::fmt;
use std::io::Write;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};

/// The 96-bit NAT64 well-known prefix, `64:ff9b::/96`, which embeds an IPv4 address (RFC 6052).
const NAT64_PREFIX: u128 = 0x64_ff9b << 64;

/// The prefix lengths, in bits, that identify one client.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct PrefixLengths {
    pub ipv4: u8,
    pub ipv6: u8,
}

impl PrefixLengths {
    /// IPv6 uses /64, because a subscriber controls a whole /64 and could otherwise use a new key
    /// for each request.
    pub const DEFAULT: Self = Self { ipv4: 32, ipv6: 64 };

    /// Masks `address` to its prefix. IPv4-mapped and NAT64 addresses are treated as IPv4.
    pub fn mask_address(self, address: IpAddr) -> AddressKey {
        let address = match address.to_canonical() {
            IpAddr::V6(v6) if v6.to_bits() >> 32 == NAT64_PREFIX => {
                Ipv4Addr::from_bits(v6.to_bits() as u32).into()
            }
            address => address,
        };
        let build_mask = |prefix_length: u8| !u128::MAX.unbounded_shr(prefix_length.into());
        match address {
            IpAddr::V4(v4) => AddressKey {
                network: Ipv4Addr::from_bits(v4.to_bits() & (build_mask(self.ipv4) >> 96) as u32)
                    .into(),
                prefix_length: self.ipv4,
            },
            IpAddr::V6(v6) => AddressKey {
                network: Ipv6Addr::from_bits(v6.to_bits() & build_mask(self.ipv6)).into(),
                prefix_length: self.ipv6,
            },
        }
    }
}

/// The network prefix that identifies a client.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct AddressKey {
    network: IpAddr,
    prefix_length: u8,
}

impl AddressKey {
    /// A buffer large enough for the longest formatted key.
    pub const EMPTY_BUFFER: [u8; 48] = [0; 48];

    /// Formats the key into `buffer`: `192.0.2.1`, `192.0.2.0/24` or `2001:db8::/64`.
    pub fn format_into<'b>(&self, buffer: &'b mut [u8; 48]) -> &'b [u8] {
        let mut unwritten = &mut buffer[..];
        let mut append_bytes =
            |text: &[u8]| unwritten.write_all(text).expect("the buffer fits any key");
        let is_host_address = match self.network {
            // Formatted manually, because `Display` is slower than a whole decision. With `length
            // <= 64`, the trailing zero groups are the longest run, so `::` replaces them.
            IpAddr::V6(network) if self.prefix_length <= 64 => {
                let groups = network.segments();
                let group_count = groups
                    .iter()
                    .rposition(|&group| group != 0)
                    .map_or(0, |last| last + 1);
                for group in &groups[..group_count] {
                    let digits = [12, 8, 4, 0]
                        .map(|shift| b"0123456789abcdef"[usize::from(group >> shift & 15)]);
                    append_bytes(&digits[(group.leading_zeros() as usize / 4).min(3)..]);
                    append_bytes(b":");
                }
                append_bytes(if group_count == 0 { b"::" } else { b":" });
                false
            }
            IpAddr::V6(network) => {
                write!(unwritten, "{network}").expect("the buffer fits any key");
                self.prefix_length == 128
            }
            IpAddr::V4(network) => {
                for (index, byte) in network.octets().into_iter().enumerate() {
                    append_bytes(if index == 0 { b"" } else { b"." });
                    append_bytes(byte.format_into(&mut NumBuffer::new()).as_bytes());
                }
                self.prefix_length == 32
            }
        };
        if !is_host_address {
            for text in ["/", self.prefix_length.format_into(&mut NumBuffer::new())] {
                unwritten
                    .write_all(text.as_bytes())
                    .expect("the buffer fits any key");
            }
        }
        let unused_bytes = unwritten.len();
        &buffer[..buffer.len() - unused_bytes]
    }
}

impl fmt::Display for AddressKey {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str(&String::from_utf8_lossy(
            self.format_into(&mut { Self::EMPTY_BUFFER }),
        ))
    }
}

/// Returns the value of `$origin_limit_addr` for `address`.
pub fn to_address_key(address: IpAddr) -> AddressKey {
    PrefixLengths::DEFAULT.mask_address(address)
}
