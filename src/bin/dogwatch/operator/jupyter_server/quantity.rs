//! Kubernetes quantities as numbers.

use serde_json::Value;

const BINARY: [&str; 6] = ["Ki", "Mi", "Gi", "Ti", "Pi", "Ei"];
const DECIMAL: [(char, i32); 9] =
    [('n', -9), ('u', -6), ('m', -3), ('k', 3), ('M', 6), ('G', 9), ('T', 12), ('P', 15), ('E', 18)];

/// A quantity as manifests hold it: a string or a bare number.
pub fn of(value: &Value) -> Option<f64> {
    value.as_f64().or_else(|| parse(value.as_str()?))
}

pub fn parse(text: &str) -> Option<f64> {
    let binary = || {
        let mut suffixes = BINARY.into_iter().zip(1..);
        suffixes.find_map(|(suffix, power)| {
            Some(text.strip_suffix(suffix)?.parse::<f64>().ok()? * 1024_f64.powi(power))
        })
    };
    // Through the parser and not a product, so that `300m` is exactly `0.3`.
    let decimal = || {
        DECIMAL
            .into_iter()
            .find_map(|(suffix, power)| format!("{}e{power}", text.strip_suffix(suffix)?).parse().ok())
    };
    text.parse().ok().or_else(binary).or_else(decimal).filter(|amount: &f64| amount.is_finite())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_notation_is_read() {
        for (text, amount) in
            [("300m", 0.3), ("2", 2.0), ("1.5Ki", 1536.0), ("2G", 2e9), ("1e3", 1e3), ("1E", 1e18)]
        {
            assert_eq!(parse(text), Some(amount), "{text}");
        }
        assert_eq!([parse("1GB"), parse("NaN"), parse("")], [None; 3]);
    }
}
