//! The README's measured figures must equal those in docs/benchmarks.md.

use std::fs;

use testbed::project_root;

fn read_page(path: &str) -> String {
    fs::read_to_string(project_root().join(path)).unwrap()
}

/// Returns the numbers in `text`, which may have thousands separators.
fn extract_numbers(text: &str) -> Vec<f64> {
    (text.replace(',', ""))
        .split(|character: char| !character.is_ascii_digit() && character != '.')
        .filter_map(|word| word.trim_end_matches('.').parse().ok())
        .collect()
}

/// Returns the text from `heading` to the next heading of level 2.
#[track_caller]
fn find_section<'a>(page: &'a str, heading: &str) -> &'a str {
    let (_, rest) = page.split_once(heading).expect(heading);
    rest.split("\n## ").next().unwrap()
}

/// Returns, for each table row with a cell that starts with `name`, the numbers in each later cell.
#[track_caller]
fn find_rows(text: &str, name: &str) -> Vec<Vec<Vec<f64>>> {
    let rows: Vec<_> = (text.lines())
        .filter_map(|line| line.split_once(&format!("| {name}")))
        .map(|(_, rest)| rest.split('|').skip(1).map(extract_numbers).collect())
        .collect();
    assert!(!rows.is_empty(), "no table row is named {name:?}");
    rows
}

#[test]
fn readme_figures_equal_the_benchmarks() {
    let (readme, benchmarks) = (read_page("README.md"), read_page("docs/benchmarks.md"));
    let comparison = find_section(&readme, "## Compared with `limit_req`");
    let matrix = find_section(&benchmarks, "## The matrix");
    let exactness = find_section(&benchmarks, "## Exactness and memory");

    // Each cell starts with "origin_limit / nginx's modules".
    let times = &find_rows(matrix, "readme ")[0];
    let get_times = |column: usize| vec![times[column][1], times[column][0]];
    let (_, mean_text) = matrix.split_once("Geometric mean of all").unwrap();
    let geometric_mean = extract_numbers(mean_text.split_once(':').unwrap().1)[0];
    let [plain, burst, quota, rate] = ["`limit_req`", "`limit_req burst=", "`quota=`", "`rate=`"]
        .map(|name| find_rows(exactness, name).remove(0));

    let expected_rows = [
        (
            "Admitted of a burst",
            vec![plain[0][0], burst[0][0], quota[0][0]],
        ),
        (
            "Admitted in the worst",
            vec![plain[1][0], burst[1][0], quota[1][0]],
        ),
        ("CPU time per request", get_times(0)),
        ("CPU time among 1,000", get_times(1)),
        ("CPU time among 100,000", get_times(2)),
        ("CPU time over all", vec![1.0, geometric_mean]),
        ("Short keys", vec![plain[2][0], quota[2][0], rate[2][0]]),
    ];
    for (name, expected) in &expected_rows {
        assert_eq!(&find_rows(comparison, name)[0].concat(), expected, "{name}");
    }
    let rows_with_figures = (find_rows(comparison, "").into_iter())
        .filter(|cells| !cells.concat().is_empty())
        .count();
    assert_eq!(rows_with_figures, expected_rows.len(), "unchecked rows");

    let redis = find_section(&benchmarks, "## Redis");
    let expected_ranges = ["edge, default slack", "origin, exact"].map(|name| {
        let mut ratios: Vec<_> = (find_rows(redis, name).iter())
            .map(|cells| cells[1][0])
            .collect();
        ratios.sort_by(f64::total_cmp);
        [ratios[0], ratios[ratios.len() - 1]]
    });
    let paragraph = (comparison.split("\n\n")).find(|text| text.starts_with("With Redis"));
    assert_eq!(
        extract_numbers(paragraph.unwrap()),
        expected_ranges.concat()
    );
}
