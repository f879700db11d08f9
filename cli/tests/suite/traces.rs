//! Bounds on how every bundled trace fares on the simulator, so that a change to placement or
//! policy cannot cost memory or page moves unnoticed. The simulator is deterministic.

use serde_json::Value;

use crate::support::{repository, vralloc};

/// A trace, its least efficiency in percent, and its most page moves.
const BOUNDS: &[(&str, f64, u64)] = &[
    ("detection_train", 97.6, 250),
    ("gnn_train", 99.0, 510),
    ("gpt2_pretrain", 99.1, 60),
    ("llama_finetune", 99.2, 160),
    ("llama_generate", 98.6, 190),
    ("llama_lora", 98.9, 370),
    ("moe_train", 98.3, 230),
    ("resnet_multiscale", 98.8, 50),
    ("extra/analytics", 86.5, 720),
    ("extra/bert_serve", 77.0, 1400),
    ("extra/multistream", 71.5, 740),
    ("extra/serving", 79.5, 470),
    ("extra/adaptive_mesh", 94.0, 160),
    ("extra/splat_fit", 88.5, 430),
    ("shapes/server_32", 41.0, 2000),
    ("shapes/server_128", 34.5, 3400),
    ("shapes/server_500", 28.5, 3000),
    ("shapes/round_robin", 47.5, 0),
    ("shapes/phases", 91.5, 9900),
    ("shapes/phases_56", 91.5, 13_700),
];

fn replay(name: &str, flags: &[&str]) -> Value {
    let trace = repository(&format!("bench/traces/{name}.csv.xz"));
    let ran = vralloc(
        &[&["replay", "--device", "sim", "--json", "--no-smallest-limit", &trace], flags].concat(),
    );
    assert_eq!(ran.status, 0, "{name}: {}", ran.err);
    serde_json::from_str(&ran.out).unwrap()
}

#[test]
fn efficiency_and_page_moves_stay_within_their_bounds() {
    for &(name, least_efficiency, most_moves) in BOUNDS {
        for flags in [&["--attach"][..], &[]] {
            let figures = replay(name, flags);
            let efficiency = 100.0 * figures["efficiency"].as_f64().unwrap();
            let moves = figures["page_moves"].as_u64().unwrap();
            assert!(efficiency >= least_efficiency, "{name} {flags:?}: {efficiency}%");
            assert!(moves <= most_moves, "{name} {flags:?}: {moves} moves");
        }
    }
}

#[test]
fn overflow_changes_nothing_while_a_trace_fits_and_takes_little_more_than_it_lacks() {
    const OVERFLOW: [&str; 3] = ["--attach", "--options", "overflow:16GiB"];
    let recorded = BOUNDS.iter().map(|bounds| bounds.0).filter(|name| !name.starts_with("shapes"));
    for name in recorded {
        let (off, on) = (replay(name, &OVERFLOW[..1]), replay(name, &OVERFLOW));
        for key in
            ["peak_held_bytes", "page_maps", "page_unmaps", "host_waits", "peak_overflow_bytes"]
        {
            assert_eq!(on[key], off[key], "{name}: {key}");
        }
        let short = replay(name, &[&OVERFLOW[..], &["--limit", "0.9x"]].concat());
        let [live, held, limit, overflow] =
            ["peak_live_bytes", "peak_held_bytes", "limit_bytes", "peak_overflow_bytes"]
                .map(|key| short[key].as_u64().unwrap());
        assert!(held <= limit && live - limit <= overflow, "{name}");
        assert!(overflow <= 2 * (live - limit), "{name}: {overflow} for {}", live - limit);
    }
}
