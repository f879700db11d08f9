use super::*;
use crate::units::GIB;

fn parse(text: &str) -> Result<Options> {
    Options::default().with(text, Origin::Program)
}

#[test]
fn spellings_agree() {
    let clean = parse("strategy:segments,limit:20GiB,stream_waits:false").unwrap();
    assert_eq!(clean.limit, Limit::Bytes(20 * GIB));
    for text in [
        " Strategy = THC ; LIMIT: 20 gb , stream-waits:No,",
        "\"strategy:Segments\r\nlimit:20g\r\nstream_waits:0\"",
        "limit:20480MiB,,Stream Waits:OFF,strategy:segments",
        "limit:21474836480,stream_waits:False,strategy:segments",
        "limit:\"20GiB\", stream_waits='off', strategy: \"segments\"",
    ] {
        assert_eq!(*parse(text).unwrap(), *clean, "{text}");
    }
}

#[test]
fn a_limit_can_be_a_share() {
    assert_eq!(parse("limit:0.5").unwrap().limit.bytes(100), 50);
    assert_eq!(parse("limit:25 %").unwrap().limit.bytes(100), 25);
    assert_eq!(parse("limit:1.5GiB").unwrap().limit, Limit::Bytes(3 * GIB / 2));
}

#[test]
fn overflow_is_a_size_a_share_or_off_and_never_just_on() {
    let cap = |text| parse(&format!("overflow:{text}")).map(|options| options.overflow).ok();
    assert_eq!(
        [cap("16 GB"), cap("25%")],
        [Some(Limit::Bytes(16 * GIB)), Some(Limit::Fraction(0.25))]
    );
    assert_eq!(["none", "Off", "false", "0", "0GiB", "0%"].map(cap), [Some(Limit::None); 6]);
    assert_eq!(["true", "on", "1", "16", "unlimited", "-1GiB", "120%"].map(cap), [None; 7]);
}

#[test]
fn a_quoted_path_loses_its_quotes_and_keeps_its_commas() {
    for (text, path) in [("record:\"run.vrec\"", "run.vrec"), ("record:'a,limit:1g'", "a,limit:1g")]
    {
        assert_eq!(parse(text).unwrap().record.as_ref().unwrap().text(), path);
        assert!(mentions(text, "record") && !mentions(text, "limit"));
    }
}

#[test]
fn what_is_no_path_is_off_or_refused() {
    for off in ["none", "None", "off", "false", "0"] {
        assert_eq!(values::path(off), Ok(None));
    }
    for bad in ["", "true", "1", "a%"] {
        assert!(values::path(bad).is_err(), "{bad}");
    }
}

#[test]
fn errors_name_the_cause() {
    for (text, named) in [
        ("stratgy:bins", "stratgy"),
        ("strategy:fast", "fast"),
        ("strategy", "strategy"),
        ("limit:80", "limit"),
        ("limit:1.5", "1.5"),
        ("limit:-1", "-1"),
        ("limit:nan", "nan"),
        ("limit:99999999999999999999GiB", "limit"),
        ("limit:\"20GiB", "'limit' opens a quote"),
        ("limit:'1,5GiB'", "1,5GiB"),
        ("record:'run.vrec,leaks:true", "'record' opens a quote"),
        ("bin_growth:1", "bin_growth"),
        ("bin_smallest:2MiB,bin_largest:1MiB", "bin_smallest"),
        (&"a".repeat(MAX_TEXT_BYTES + 1), "the most is"),
    ] {
        let message = parse(text).unwrap_err().to_string();
        assert!(message.contains(named), "{message}");
    }
    assert!(Options::default().for_pool("tracking:1").is_err());
}

#[test]
fn shown_values_parse_back() {
    let options = parse("strategy:cub,limit:80%,bin_cache:3MiB,bin_smallest:700,record:'a,b'");
    let options = options.unwrap();
    for (index, row) in TABLE.iter().enumerate() {
        let text = format!("{}:{}", row.name(), options.describe(index).0);
        assert_eq!(*options.with(&text, Origin::Program).unwrap(), *options, "{text}");
    }
}

#[test]
fn flags_are_read_and_other_arguments_ignored() {
    let with = |words: &[&str]| {
        let words: Vec<String> = words.iter().map(|&word| word.into()).collect();
        Options::default().with_arguments(&words)
    };
    let options =
        with(&["job", "-v", "--caffe2_hip_memory_pool=cub", "--caffe2_gpu_memory_tracking"])
            .unwrap();
    assert_eq!((options.strategy, options.tracking), (Some(Strategy::Bins), true));
    let spaced = with(&["--caffe2_cuda_memory_pool", "none"]).unwrap();
    assert_eq!(spaced.strategy, Some(Strategy::Direct));
    assert_eq!(*with(&["--caffe2_cuda_memory_pool='none'"]).unwrap(), *spaced);
    assert!(with(&["--caffe2_cuda_memory_pool=x"]).unwrap_err().to_string().contains("caffe2"));
}

#[test]
fn the_manual_has_every_row_of_the_table() {
    let manual = include_str!("../../docs/options.md");
    for row in TABLE {
        let scope = format!("{:?}", row.scope).to_lowercase();
        let (name, default, help) = (row.name(), row.default, row.help.to_string_lossy());
        let line = format!("| `{name}` | `{default}` | {scope} | {help} |");
        assert!(manual.contains(&line), "docs/options.md lacks: {line}");
    }
}
