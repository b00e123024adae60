//! Names that come from outside: turning them into text, and suggesting one for a near miss.

/// Bytes that are not UTF-8 become `\xNN`, so that different names stay different.
pub fn from_bytes(bytes: &[u8]) -> String {
    let mut text = String::with_capacity(bytes.len());
    for chunk in bytes.utf8_chunks() {
        text.push_str(chunk.valid());
        text.extend(chunk.invalid().escape_ascii().map(char::from));
    }
    text
}

pub fn until_nul(bytes: &[u8]) -> &[u8] {
    bytes.split(|byte| *byte == 0).next().unwrap_or_default()
}

/// Escapes what a terminal would act on: control characters and changes of writing direction.
pub fn printable(name: &str) -> String {
    if name.bytes().all(|byte| matches!(byte, b' '..=b'~')) {
        return name.into();
    }
    let mut text = String::with_capacity(name.len());
    for character in name.chars() {
        if character.is_control()
            || matches!(character, '\u{2028}'..='\u{202e}' | '\u{2066}'..='\u{2069}')
        {
            text.extend(character.escape_default());
        } else {
            text.push(character);
        }
    }
    text
}

/// A clause such as "; did you mean a or b?", or nothing if no candidate is near.
pub fn suggestion(given: &str, candidates: impl IntoIterator<Item = impl AsRef<str>>) -> String {
    let given = given.to_lowercase();
    let allowed = (given.len() / 3).max(1);
    let mut near: Vec<_> = candidates
        .into_iter()
        .filter_map(|candidate| {
            let name = candidate.as_ref().to_lowercase();
            let within = (given.len() > 2 && name.contains(&given)).then_some(allowed);
            let distance = (name.len().abs_diff(given.len()) <= allowed)
                .then(|| strsim::osa_distance(&given, &name))
                .filter(|distance| *distance <= allowed);
            Some((distance.or(within)?, name.len(), printable(candidate.as_ref())))
        })
        .collect();
    near.sort();
    near.dedup();
    let names: Vec<_> = near.into_iter().take(3).map(|(_, _, name)| name).collect();
    if names.is_empty() { String::new() } else { format!("; did you mean {}?", names.join(" or ")) }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn hostile_names_stay_text() {
        assert_eq!(from_bytes(b"caf\xc3\xa9\xff"), "café\\xff");
        assert_eq!(printable("a\x1b[2J\n\u{202e}é"), "a\\u{1b}[2J\\n\\u{202e}é");
    }

    #[test]
    fn only_near_names_are_suggested() {
        let events = ["cycles", "page-faults", "instructions"];
        assert_eq!(suggestion("cylces", events), "; did you mean cycles?");
        assert_eq!(suggestion("FAULT", events), "; did you mean page-faults?");
        assert_eq!(suggestion("zebra", events), "");
    }
}
