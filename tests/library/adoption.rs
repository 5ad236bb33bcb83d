//! The manual's claim about what it takes to adopt the library.

/// The lines of an example's `main` function.
fn body(source: &str) -> Vec<&str> {
    source.lines().skip_while(|line| *line != "#[tokio::main]").collect()
}

/// The lines that are in only one of the two, apart from imports.
fn changed_lines(stock: &str, ported: &str) -> usize {
    let (stock, ported) = (body(stock), body(ported));
    let only_in = |one: &[&str], other: &[&str]| one.iter().filter(|line| !other.contains(line)).count();
    only_in(&stock, &ported) + only_in(&ported, &stock)
}

#[test]
fn each_port_removes_and_adds_at_most_fifteen_lines_together() {
    for name in ["certificates", "documents", "replicator", "tenants"] {
        let folder = std::path::Path::new(env!("CARGO_MANIFEST_DIR")).join("examples").join(name);
        let [stock, ported, reconciler] = ["stock.rs", "main.rs", "reconciler.rs"]
            .map(|it| std::fs::read_to_string(folder.join(it)).unwrap());
        let changed = changed_lines(&stock, &ported);
        println!("measured: the port of {name} removes and adds {changed} lines");
        assert!((1..=15).contains(&changed), "{name}: {changed}");
        assert!(!stock.contains("dogwatch::") && !reconciler.contains("dogwatch::"), "{name}");
    }
}

#[test]
fn the_manual_shows_the_real_difference_and_it_is_at_most_ten_lines() {
    let manual = include_str!("../../docs/library.md");
    let diff: Vec<_> = manual
        .lines()
        .skip_while(|line| *line != "```diff")
        .skip(1)
        .take_while(|line| *line != "```")
        .collect();
    let side_without = |sign: char| {
        diff.iter().filter(|line| !line.starts_with(sign)).map(|line| &line[1..]).collect::<Vec<_>>()
    };
    assert_eq!(side_without('+'), body(include_str!("../../examples/site/stock.rs")));
    assert_eq!(side_without('-'), body(include_str!("../../examples/site/main.rs")));
    assert!(diff.iter().filter(|line| line.starts_with(['+', '-'])).count() <= 10);
}
