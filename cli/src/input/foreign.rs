//! Names the files that are not read, and says how to get one that is.

use super::{GZIP_MAGIC, XZ_MAGIC};

const TWICE: &str = "packed twice; unpack it once";
const UTF_16: &str = "UTF-16 text; save it as UTF-8";
const NSIGHT: &str = "an Nsight Systems report or another database";

const RECORD_PYTORCH: &str = "give the profiler's own trace, from export_chrome_trace, or a snapshot from \
                              torch.cuda.memory._dump_snapshot";
const RECORD_ANY: &str = "record the job with VRALLOC_CONF=record:run.vrec vralloc run -- PROGRAM";

pub fn contains(text: &[u8], part: &str) -> bool {
    text.windows(part.len()).any(|window| window == part.as_bytes())
}

/// What a file that cannot be read as it is looks like, by its first bytes.
pub fn by_magic(head: &[u8]) -> Option<&'static str> {
    const KNOWN: [(&[u8], &str); 7] = [
        (GZIP_MAGIC, TWICE),
        (XZ_MAGIC, TWICE),
        (b"\x28\xb5\x2f\xfd", "zstd data; unpack it, or pack it with xz"),
        (b"BZh", "bzip2 data; unpack it, or pack it with xz"),
        (b"PK\x03\x04", "a zip archive or a workbook; unpack it, or save it as CSV"),
        (b"\xff\xfe", UTF_16),
        (b"\xfe\xff", UTF_16),
    ];
    KNOWN.iter().find(|(magic, _)| head.starts_with(magic)).map(|&(_, advice)| advice)
}

/// Likewise for a file that has turned out to have no header row.
pub fn by_contents(head: &[u8]) -> Option<String> {
    let has = |part| contains(head, part);
    let first: Vec<u8> = head.iter().copied().filter(u8::is_ascii_graphic).take(2).collect();
    let (name, advice) = match head {
        // A protocol buffer that begins with a pprof profile's first sample type.
        [b'\n', ..=6, 8, ..] => (
            "a pprof file, such as a JAX memory profile, which has no allocations and frees",
            "record the job with VRALLOC_CONF=record:run.vrec vralloc run --jax -- PROGRAM",
        ),
        _ if first == b"[[" || has("GPU Memory Timeline HTML") => {
            ("a PyTorch memory timeline, which has only totals", RECORD_PYTORCH)
        }
        _ if has("PyTorch CUDA memory summary") || has("CUDA out of memory") => {
            ("PyTorch's summary or error message, which has only totals", RECORD_PYTORCH)
        }
        _ if ["RMM LOG", "][A][", "] [A]["].into_iter().any(has) => (
            "RMM's debug log, which is not its log of allocations",
            "write that with rmm.enable_logging(log_file_name=...) or rmm::mr::logging_resource_adaptor",
        ),
        _ if has("memory.used") || has("NVIDIA-SMI") => {
            ("nvidia-smi's output, which has only totals", RECORD_ANY)
        }
        _ if head.starts_with(b"SQLite format") || head.starts_with(b"NVIDIA Tegra Profiler") => {
            (NSIGHT, RECORD_ANY)
        }
        _ if first.starts_with(b"<") => ("a web page with no snapshot in it", RECORD_PYTORCH),
        _ => return None,
    };
    Some(format!("{name}; {advice}"))
}
