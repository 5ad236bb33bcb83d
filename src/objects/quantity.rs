//! Kubernetes quantities, which the server stores in a spelling of its own.

use serde_json::Value;

const BINARY: [&str; 6] = ["Ki", "Mi", "Gi", "Ti", "Pi", "Ei"];
const DECIMAL: [&str; 10] = ["n", "u", "m", "", "k", "M", "G", "T", "P", "E"];

/// A quantity as manifests hold it: a string or a bare number.
pub fn of(quantity: &Value) -> Option<f64> {
    quantity.as_f64().or_else(|| parse(quantity.as_str()?))
}

/// A quantity in its base unit, such as cores or bytes.
pub fn parse(text: &str) -> Option<f64> {
    let (digits, exponent) = exact(text)?;
    // Through the parser and not a product, so that `300m` is exactly `0.3`.
    format!("{digits}e{exponent}").parse().ok().filter(|amount: &f64| amount.is_finite())
}

/// A quantity in thousandths, rounded away from zero as the server rounds it.
pub(crate) fn thousandths(quantity: &Value) -> Option<i128> {
    let (digits, exponent) = match quantity {
        Value::String(text) => exact(text.trim()),
        Value::Number(number) => exact(&number.to_string()),
        _ => None,
    }?;
    let power = 10_i128.checked_pow((exponent + 3).unsigned_abs().try_into().ok()?)?;
    if exponent < -3 { Some(digits / power + (digits % power).signum()) } else { digits.checked_mul(power) }
}

/// A whole number, and the power of ten to multiply it by.
fn exact(text: &str) -> Option<(i128, i64)> {
    let unsigned = text.strip_prefix(['+', '-']).unwrap_or(text);
    let (number, suffix) =
        unsigned.split_at(unsigned.find(|c: char| !c.is_ascii_digit() && c != '.').unwrap_or(unsigned.len()));
    let (whole, fraction) = number.split_once('.').unwrap_or((number, ""));
    let (factor, exponent) = scale(suffix)?;
    let digits = format!("{whole}{fraction}").parse::<i128>().ok()?.checked_mul(factor)?;
    let exponent = i64::from(exponent) - i64::try_from(fraction.len()).ok()?;
    Some((if text.starts_with('-') { -digits } else { digits }, exponent))
}

/// What a suffix multiplies by: a factor, and a power of ten.
fn scale(suffix: &str) -> Option<(i128, i32)> {
    if let Some((_, power)) = BINARY.into_iter().zip(1..).find(|(name, _)| *name == suffix) {
        return Some((1024_i128.pow(power), 0));
    }
    let named = DECIMAL.into_iter().zip((-9..).step_by(3)).find(|(name, _)| *name == suffix);
    let exponent =
        named.map(|(_, exponent)| exponent).or_else(|| suffix.strip_prefix(['e', 'E'])?.parse().ok());
    Some((1, exponent?))
}

#[cfg(test)]
mod tests {
    use serde_json::json;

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

    #[test]
    fn spellings_of_one_amount_are_equal() {
        let pairs = [
            (json!("0.5"), "500m"),
            (json!(8), "8"),
            (json!(0.25), "250m"),
            (json!("1.2Gi"), "1288490188800m"),
            (json!("32.0Gi"), "32768Mi"),
            (json!("1e3"), "1k"),
            (json!("2E"), "2e18"),
            (json!("100u"), "1m"),
            (json!("-.5"), "-500m"),
        ];
        for (typed, stored) in pairs {
            assert!(thousandths(&typed).is_some(), "{typed}");
            assert_eq!(thousandths(&typed), thousandths(&json!(stored)), "{typed}");
        }
        assert_ne!(thousandths(&json!("1G")), thousandths(&json!("1Gi")));
    }

    #[test]
    fn what_is_no_quantity_has_no_amount() {
        for text in ["", ".", "Gi", "1.2.3", "1 Gi", "1e2147483647", "--1", "é"] {
            assert_eq!(thousandths(&json!(text)), None, "{text}");
        }
    }
}
