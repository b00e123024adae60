//! Checks `--filter`, `--by` and `--hist` against a tracepoint's fields, and makes its [`Probe`].

use agent_common::limits;
use agent_common::probe::{ACCEPT, Field, Key, Probe, REJECT, Test, place};
use anyhow::{Context, Error, Result, anyhow, bail, ensure};

use super::filter::{self, Comparison, Expression, Literal, Mistake, Operator};
use super::format::Format;
use super::glob::Automaton;

/// What the user asked of a tracepoint.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Query {
    pub filter: Option<String>,
    pub by: Vec<String>,
    pub histogram: Option<String>,
}

#[derive(Clone, Debug, PartialEq)]
pub struct Tracepoint {
    pub format: Format,
    pub query: Query,
    pub probe: Probe,
    pub automaton: Automaton,
}

impl Tracepoint {
    pub fn new(format: Format, query: &Query) -> Result<Self> {
        let mut tracepoint = Self {
            format,
            query: query.clone(),
            probe: Probe::default(),
            automaton: Automaton::default(),
        };
        if let Some(text) = &query.filter {
            let compiled = filter::parse(text)
                .and_then(|expression| tracepoint.emit(&expression, ACCEPT, REJECT));
            compiled.map_err(|mistake| tracepoint.explain(text, mistake))?;
        }
        tracepoint.add_keys().map_err(|error| anyhow!("{error:#}\n{}", tracepoint.field_list()))?;
        let probe = &mut tracepoint.probe;
        let fields =
            probe.tests.iter().map(|test| &test.field).chain(&probe.by).chain([&probe.histogram]);
        let numbers = fields.filter(|field| field.place == place::NUMBER && field.size > 0);
        let words =
            numbers.filter_map(|field| Some(((1 << (field.size / 4)) - 1) << field.first_word()?));
        probe.words = words.fold(0, |all, own: u32| all | own);
        Ok(tracepoint)
    }

    /// The bytes that the values of `--by` take in a key.
    pub fn key_bytes(&self) -> u32 {
        self.probe.by[..self.query.by.len()].iter().map(Field::key_bytes).sum()
    }

    pub fn has_breakdown(&self) -> bool {
        !self.query.by.is_empty() || self.query.histogram.is_some()
    }

    fn field_list(&self) -> String {
        format!("the fields of {}: {}", self.format.name, self.format.field_names().join(", "))
    }

    fn explain(&self, text: &str, Mistake { place, message }: Mistake) -> Error {
        const CONTEXT: usize = 60;
        let shown = text.floor_char_boundary(place.start.saturating_sub(CONTEXT))
            ..text.floor_char_boundary(place.start + CONTEXT);
        let blanks = " ".repeat(text[shown.start..place.start].chars().count());
        let carets = "^".repeat(text[place.start..place.end.min(shown.end)].chars().count().max(1));
        let line = text[shown].replace(char::is_control, " ");
        anyhow!("bad filter: {message}\n  {line}\n  {blanks}{carets}\n{}", self.field_list())
    }

    fn add_keys(&mut self) -> Result<()> {
        let Query { by, histogram, .. } = &self.query;
        ensure!(by.len() <= limits::BY_FIELDS, "--by takes at most {} fields", limits::BY_FIELDS);
        for (field, name) in self.probe.by.iter_mut().zip(by) {
            *field = self.format.field(name).context("bad --by")?;
        }
        ensure!(
            size_of::<Key>() + self.key_bytes() as usize <= limits::KEY,
            "--by has room for two long strings"
        );
        self.probe.by_count = by.len() as u32;
        self.probe.marks_compat = (self.format.name.starts_with("raw_syscalls:")
            && by.iter().any(|name| name == "id"))
        .into();
        if let Some(name) = histogram {
            self.probe.histogram = self.format.field(name).context("bad --hist")?;
            ensure!(!self.probe.histogram.is_text(), "bad --hist: {name} is text, not a number");
            self.probe.has_histogram = 1;
        }
        Ok(())
    }

    /// Appends the tests of an expression, which go on to `if_true` or `if_false`.
    fn emit(
        &mut self,
        expression: &Expression,
        if_true: u32,
        if_false: u32,
    ) -> Result<(), Mistake> {
        let after = |left| self.probe.test_count + comparisons(left);
        let (right, left_done) = match expression {
            Expression::Not(inner) => return self.emit(inner, if_false, if_true),
            Expression::And(left, right) => (right, self.emit(left, after(left), if_false)),
            Expression::Or(left, right) => (right, self.emit(left, if_true, after(left))),
            Expression::Comparison(comparison) => {
                let (test, holds) = self.test(comparison)?;
                let (if_true, if_false) =
                    if holds { (if_true, if_false) } else { (if_false, if_true) };
                self.probe.tests[self.probe.test_count as usize] =
                    Test { if_true, if_false, ..test };
                self.probe.test_count += 1;
                return Ok(());
            }
        };
        left_done.and_then(|()| self.emit(right, if_true, if_false))
    }

    /// Also returns whether the comparison holds when the test passes, or when it fails.
    fn test(
        &mut self,
        Comparison { field: name, operator, literal, places }: &Comparison,
    ) -> Result<(Test, bool), Mistake> {
        let at = |part: usize| {
            move |error: Error| Mistake {
                place: places[part].clone(),
                message: format!("{error:#}"),
            }
        };
        let mut field = self.format.field(name).map_err(at(0))?;
        if let (place::POINTER, Literal::Number(_)) = (field.place, literal) {
            field = Field { place: place::NUMBER, size: 8, ..field };
        }
        match (literal, field.is_text()) {
            (Literal::Text(text), true) => {
                let first = match operator {
                    Operator::Equal | Operator::NotEqual => {
                        self.automaton.add_literal(text, *operator == Operator::NotEqual)
                    }
                    Operator::Matches => self
                        .automaton
                        .add_glob(text.strip_prefix('!').unwrap_or(text), text.starts_with('!')),
                    _ => return Err(at(1)(anyhow!("{name} is text, which takes ==, != or ~"))),
                };
                Ok((Test { field, low: first.map_err(at(2))?.into(), ..Test::default() }, true))
            }
            (Literal::Number(number), false) => {
                compare(field, *operator, fit(name, field, *number).map_err(at(2))?).map_err(at(1))
            }
            (Literal::Text(_), false) => Err(at(2)(anyhow!("{name} is a number, not text"))),
            (Literal::Number(_), true) => {
                Err(at(2)(anyhow!("{name} is text, so its value goes in quotes")))
            }
        }
    }
}

fn comparisons(expression: &Expression) -> u32 {
    match expression {
        Expression::Comparison(_) => 1,
        Expression::Not(inner) => comparisons(inner),
        Expression::And(left, right) | Expression::Or(left, right) => {
            comparisons(left) + comparisons(right)
        }
    }
}

/// The literal as the field would hold it. It may be written as signed or as unsigned.
fn fit(name: &str, field: Field, number: i128) -> Result<u64> {
    let (bits, value) = (8 * field.size, field.widen(number as u64));
    ensure!(
        number >= 0 || field.signed != 0,
        "{name} is unsigned; the bits of {number} are {value:#x}"
    );
    // The kernel takes an `int` argument for 64 bits, so its users write -100 as 0xffffffffffffff9c.
    let fits = (-(1 << (bits - 1))..1 << bits).contains(&number) || i128::from(value) == number;
    ensure!(fits, "{number} does not fit in the {bits} bits of {name}");
    Ok(value)
}

fn compare(field: Field, operator: Operator, value: u64) -> Result<(Test, bool)> {
    let lowest = if field.signed == 0 { 0 } else { i64::MIN as u64 };
    let range =
        |low: u64, high: u64| Test { field, low, span: high.wrapping_sub(low), ..Test::default() };
    let (equal, at_most, at_least) =
        (range(value, value), range(lowest, value), range(value, lowest.wrapping_sub(1)));
    Ok(match operator {
        Operator::Equal => (equal, true),
        Operator::NotEqual => (equal, false),
        Operator::AtMost => (at_most, true),
        Operator::Greater => (at_most, false),
        Operator::AtLeast => (at_least, true),
        Operator::Less => (at_least, false),
        Operator::SharesBits if value == 0 => (range(0, u64::MAX), false),
        Operator::SharesBits => (Test { field, mask: value, ..Test::default() }, true),
        Operator::Matches => bail!("~ is for text, and this field is a number"),
    })
}

#[cfg(test)]
mod tests {
    use agent_common::probe::Event;

    use super::*;

    const FORMAT: &str = "name: event\nID: 7\nformat:\n\
        \tfield:int common_pid;\toffset:4;\tsize:4;\tsigned:1;\n\n\
        \tfield:u8 byte;\toffset:8;\tsize:1;\tsigned:0;\n\
        \tfield:short half;\toffset:10;\tsize:2;\tsigned:1;\n\
        \tfield:__rel_loc char[] path;\toffset:12;\tsize:4;\tsigned:0;\n\
        \tfield:u64 wide[2];\toffset:16;\tsize:16;\tsigned:0;\n";

    fn compile(filter: &str) -> Result<Tracepoint> {
        Tracepoint::new(
            Format::parse("test:event", FORMAT)?,
            &Query { filter: Some(filter.into()), ..Query::default() },
        )
    }

    /// `byte` is 200, `half` is -2, `path` is "/etc/hosts", and `wide[1]` has all bits set.
    struct Example<'a>(&'a Automaton);

    impl Event for Example<'_> {
        fn number(&self, field: &Field) -> u64 {
            let mut record = [0xff; 40];
            record[8..12].copy_from_slice(&[200, 0x55, 0xfe, 0xff]);
            bytemuck::pod_read_unaligned(&record[field.offset as usize..][..8])
        }

        fn matches(&self, field: &Field, first_state: u32) -> bool {
            field.place == place::REL_LOC
                && self.0.matches(first_state as u16, "/etc/hosts".bytes())
        }
    }

    #[test]
    fn filters_mean_what_they_mean_to_the_kernel() {
        for (filter, expected) in [
            ("byte == 0310 && byte > 199 && byte <= 0xC8", true),
            ("byte < 0 || byte > 255 || byte & 0 || byte & 1", false),
            ("half < 0 && half >= -2 && half == 65534 && half & 0x8000", true),
            ("wide[1] > 0x7fffffffffffffff && wide[1] != 0", true),
            ("byte == 200 || byte == 1 && byte == 2", true),
            ("(byte == 200 || byte == 1) && byte == 2", false),
            ("!byte == 1 && !(half == -2 && !!byte == 1)\r\n", true),
            (
                "path == '/etc/hosts' && path != \"/etc\" && path ~ '*/h?st[a-s]' && path ~ '!/usr*'",
                true,
            ),
            ("path == '/etc/*'", false),
        ] {
            let Tracepoint { probe, automaton, .. } = compile(filter).unwrap();
            assert_eq!(probe.accepts(&Example(&automaton)), expected, "{filter}");
        }
    }

    #[test]
    fn a_mistake_has_carets_under_it() {
        let long = ["byte == 1"; 33].join("||");
        for (filter, wrong, phrase) in [
            ("half == 1 && bite == 1", "bite", "did you mean byte"),
            ("byte = 1", "=", "expected one of"),
            ("byte == 1 and half == 2", "and", "&&"),
            ("byte == 256", "256", "8 bits"),
            ("half == -40000", "-40000", "16 bits"),
            ("byte != -1", "-1", "unsigned"),
            ("byte == half", "half", "expected a number"),
            ("byte == 09", "09", "expected a number"),
            ("byte ~ 1", "~", "for text"),
            ("path == 'é' || path < 'a'", "<", "is text"),
            ("path == 'a", "'", "not closed"),
            ("wide == 1", "wide", "wide[0]"),
            ("wide[2] == 1", "wide[2]", "2 elements"),
            ("byte == 1)", ")", "has no"),
            ("(byte == 1", "", "')'"),
            ("", "", "name of a field"),
            (&long, "byte", "32 comparisons"),
            (&"(".repeat(4000), "(", "deeper"),
            (&"(".repeat(5000), "(", "4096 bytes"),
        ] {
            let error = compile(filter).unwrap_err().to_string();
            let [message, line, carets, fields] = error.lines().collect::<Vec<_>>()[..] else {
                panic!("{error}")
            };
            let marked: String = line
                .chars()
                .zip(carets.chars())
                .filter(|(_, mark)| *mark == '^')
                .map(|(it, _)| it)
                .collect();
            assert!(
                marked == wrong
                    && message.contains(phrase)
                    && fields.contains("byte, half, path, wide, comm"),
                "{error}"
            );
        }
    }
}
