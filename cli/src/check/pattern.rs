//! The bytes that checks write, and comparing them with what comes back.

use anyhow::{Result, bail};

/// Bytes in which no aligned word is zero or occurs twice, here or under another seed. So a page
/// that is lost, stale or out of place cannot pass for the right one.
pub fn pattern(seed: u32, len: u64) -> Vec<u8> {
    // Both steps keep words distinct, and together they make every byte depend on the seed.
    const ODD: u64 = 0x9e37_79b9_7f4a_7c15;
    let first = (u64::from(seed) << 32) + 1;
    let mut bytes = vec![0; len as usize];
    for (number, word) in (first..).zip(bytes.as_chunks_mut().0) {
        let product = number.wrapping_mul(ODD);
        *word = (product ^ (product >> 32)).to_le_bytes();
    }
    bytes
}

/// The error says where and how `found`, the contents of `what`, differs.
pub fn compare(found: &[u8], wanted: &[u8], what: &str) -> Result<()> {
    if found == wanted {
        return Ok(());
    }
    let mut wrong = found.iter().zip(wanted).enumerate().filter(|(_, (byte, right))| byte != right);
    let Some((offset, (byte, right))) = wrong.next() else {
        bail!("{what} has {} bytes instead of {}", found.len(), wanted.len());
    };
    let (count, all) = (wrong.count() + 1, found.len());
    bail!(
        "{what} has {count} wrong bytes of {all}; the first, at {offset:#x}, is {byte:#04x} \
         instead of {right:#04x}"
    )
}
