//! Kubernetes quantities, which the server stores in a spelling of its own.

use serde_json::Value;

const BINARY: [&str; 6] = ["Ki", "Mi", "Gi", "Ti", "Pi", "Ei"];
const DECIMAL: [&str; 10] = ["n", "u", "m", "", "k", "M", "G", "T", "P", "E"];

/// A quantity in thousandths, rounded away from zero as the server rounds it.
pub(super) fn thousandths(quantity: &Value) -> Option<i128> {
    let text = match quantity {
        Value::String(text) => text.trim().to_owned(),
        Value::Number(number) => number.to_string(),
        _ => return None,
    };
    let unsigned = text.strip_prefix(['+', '-']).unwrap_or(&text);
    let (number, suffix) =
        unsigned.split_at(unsigned.find(|c: char| !c.is_ascii_digit() && c != '.').unwrap_or(unsigned.len()));
    let (whole, fraction) = number.split_once('.').unwrap_or((number, ""));
    let (factor, exponent) = scale(suffix)?;
    let digits = format!("{whole}{fraction}").parse::<u128>().ok()?.checked_mul(factor)?;
    let exponent = i64::from(exponent) + 3 - i64::try_from(fraction.len()).ok()?;
    let power = 10_u128.checked_pow(exponent.unsigned_abs().try_into().ok()?)?;
    let size =
        i128::try_from(if exponent < 0 { digits.div_ceil(power) } else { digits.checked_mul(power)? })
            .ok()?;
    Some(if text.starts_with('-') { -size } else { size })
}

/// What a suffix multiplies by: a factor, and a power of ten.
fn scale(suffix: &str) -> Option<(u128, i32)> {
    if let Some((_, power)) = BINARY.into_iter().zip(1..).find(|(name, _)| *name == suffix) {
        return Some((1024_u128.pow(power), 0));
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
