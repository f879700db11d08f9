//! Bounds on how every bundled trace fares on the simulator, so that a change to placement or
//! policy cannot cost memory or page moves unnoticed. The simulator is deterministic.

use serde_json::Value;

use crate::support::{repository, vralloc};

/// A trace, its least efficiency in percent, and its most page moves.
const BOUNDS: &[(&str, f64, u64)] = &[
    ("detection_train", 97.6, 260),
    ("gnn_train", 98.8, 480),
    ("gpt2_pretrain", 99.1, 80),
    ("llama_finetune", 99.0, 135),
    ("llama_generate", 98.3, 175),
    ("llama_lora", 98.6, 340),
    ("moe_train", 98.1, 165),
    ("resnet_multiscale", 99.0, 30),
    ("extra/analytics", 98.1, 1290),
    ("extra/multistream", 96.3, 1650),
    ("extra/serving", 92.0, 1550),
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
