//! `vralloc info`: what the library would find in a program started from here.

use std::process::ExitCode;

use anyhow::Result;
use vralloc::driver::{Driver, Properties, loader};
use vralloc::options::{Options, TABLE};
use vralloc::units::{Kind, Size};

use crate::output;

/// Creates no context, so it takes no memory on any GPU.
pub fn run() -> Result<ExitCode> {
    let mut lines = vec![format!("vralloc {}", env!("CARGO_PKG_VERSION")), String::new()];
    match loader::load_gpu() {
        Ok(driver) => lines.extend(devices(&*driver)?),
        Err(reason) => lines.push(format!("Driver: {reason}")),
    }
    // Bad options should not hide the devices.
    output::print(&lines)?;

    let options = Options::from_environment()?;
    let mut lines = vec![String::new(), "Option\tValue\tFrom".to_owned()];
    for (index, row) in TABLE.iter().enumerate() {
        let (value, origin) = options.describe(index);
        lines.push(format!("{}\t{value}\t{}", row.name(), origin.name().to_string_lossy()));
    }
    output::print(&lines)?;
    Ok(ExitCode::SUCCESS)
}

/// The driver, a table of its devices, and which can access which.
pub(crate) fn devices(driver: &dyn Driver) -> Result<Vec<String>> {
    let devices = 0..driver.device_count();
    let mut lines = vec![
        format!("Driver: {}", version(driver.kind(), driver.properties(0)?.driver_version)),
        String::new(),
        "Device\tName\tMemory\tCapability\tVirtual memory".to_owned(),
    ];
    for index in devices.clone() {
        let properties = driver.properties(index)?;
        let Properties { name, total_bytes, capability: (major, minor), .. } = &properties;
        let (memory, pages) = (Size(*total_bytes), virtual_memory(&properties));
        lines.push(format!("gpu:{index}\t{name}\t{memory}\t{major}.{minor}\t{pages}"));
    }
    if devices.len() < 2 {
        return Ok(lines);
    }
    let peers: String = devices.clone().map(|peer| format!("\tgpu:{peer}")).collect();
    lines.extend([String::new(), format!("Can access{peers}")]);
    for index in devices.clone() {
        let mut line = format!("gpu:{index}");
        for peer in devices.clone() {
            line += match peer == index {
                true => "\t-",
                false if driver.can_access_peer(index, peer)? => "\tyes",
                false => "\tno",
            };
        }
        lines.push(line);
    }
    Ok(lines)
}

fn version(kind: Kind, encoded: u32) -> String {
    match kind {
        // Faults come and go between the builds of one ROCm release.
        Kind::Hip => {
            format!(
                "HIP {}.{}.{}",
                encoded / 10_000_000,
                encoded / 100_000 % 100,
                encoded % 100_000
            )
        }
        _ => format!("CUDA {}.{}", encoded / 1000, encoded % 1000 / 10),
    }
}

fn virtual_memory(properties: &Properties) -> &'static str {
    match (properties.has_virtual_memory, properties.prefers_pages) {
        (true, true) => "yes",
        (true, false) => "only with strategy:pages",
        (false, _) => "no",
    }
}
