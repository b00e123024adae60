//! The grammar of the kernel's tracepoint filters.

use std::ops::Range;

use agent_common::limits;

pub const LONGEST: usize = 4096;
pub const DEEPEST: usize = 32;
const LONGEST_STRING: usize = 255;

/// Something that is wrong, and the bytes of the filter in which it is.
#[derive(Debug)]
pub struct Mistake {
    pub place: Range<usize>,
    pub message: String,
}

#[derive(Clone, Copy, Debug, Eq, PartialEq)]
pub enum Operator {
    Equal,
    NotEqual,
    Less,
    AtMost,
    Greater,
    AtLeast,
    SharesBits,
    Matches,
}

#[derive(Debug)]
pub enum Literal<'a> {
    Number(i128),
    Text(&'a str),
}

#[derive(Debug)]
pub struct Comparison<'a> {
    pub field: &'a str,
    pub operator: Operator,
    pub literal: Literal<'a>,
    /// Of the field, the operator and the literal.
    pub places: [Range<usize>; 3],
}

#[derive(Debug)]
pub enum Expression<'a> {
    Comparison(Comparison<'a>),
    Not(Box<Self>),
    And(Box<Self>, Box<Self>),
    Or(Box<Self>, Box<Self>),
}

struct Parser<'a> {
    text: &'a str,
    at: usize,
    comparisons: usize,
}

pub fn parse(text: &str) -> Result<Expression<'_>, Mistake> {
    let mut parser = Parser { text, at: 0, comparisons: 0 };
    if text.len() > LONGEST {
        return Err(Mistake {
            place: 0..0,
            message: format!("it is longer than the limit of {LONGEST} bytes"),
        });
    }
    let expression = parser.any(0)?;
    match parser.rest() {
        "" => Ok(expression),
        rest if rest.starts_with(')') => Err(parser.mistake("this ')' has no '('")),
        _ => Err(parser.mistake("expected && or ||")),
    }
}

impl<'a> Parser<'a> {
    /// Skips blanks.
    fn rest(&mut self) -> &'a str {
        let rest = self.text[self.at..].trim_start();
        self.at = self.text.len() - rest.len();
        rest
    }

    fn eat(&mut self, token: &str) -> bool {
        let found = self.rest().starts_with(token);
        self.at += if found { token.len() } else { 0 };
        found
    }

    fn word(&mut self) -> (&'a str, Range<usize>) {
        let rest = self.rest();
        let length = rest
            .find(|next: char| !next.is_ascii_alphanumeric() && !"_.[]-".contains(next))
            .unwrap_or(rest.len());
        self.at += length;
        (&rest[..length], self.at - length..self.at)
    }

    /// At the next word.
    fn mistake(&mut self, message: impl Into<String>) -> Mistake {
        Mistake { place: self.word().1, message: message.into() }
    }

    fn any(&mut self, depth: usize) -> Result<Expression<'a>, Mistake> {
        let mut expression = self.all(depth)?;
        while self.eat("||") {
            expression = Expression::Or(expression.into(), self.all(depth)?.into());
        }
        Ok(expression)
    }

    fn all(&mut self, depth: usize) -> Result<Expression<'a>, Mistake> {
        let mut expression = self.operand(depth)?;
        while self.eat("&&") {
            expression = Expression::And(expression.into(), self.operand(depth)?.into());
        }
        Ok(expression)
    }

    fn operand(&mut self, depth: usize) -> Result<Expression<'a>, Mistake> {
        if depth == DEEPEST && self.rest().starts_with(['(', '!']) {
            return Err(self.mistake(format!("it is nested deeper than the limit of {DEEPEST}")));
        }
        if self.eat("!") {
            return Ok(Expression::Not(self.operand(depth + 1)?.into()));
        }
        if !self.eat("(") {
            return self.comparison().map(Expression::Comparison);
        }
        let inner = self.any(depth + 1)?;
        if self.eat(")") { Ok(inner) } else { Err(self.mistake("expected &&, || or ')'")) }
    }

    fn comparison(&mut self) -> Result<Comparison<'a>, Mistake> {
        self.comparisons += 1;
        if self.comparisons > limits::FILTER_TESTS {
            return Err(self.mistake(format!(
                "it has more than the limit of {} comparisons",
                limits::FILTER_TESTS
            )));
        }
        if !self.rest().starts_with(|first: char| first.is_ascii_alphabetic() || first == '_') {
            return Err(self.mistake("expected the name of a field, as in fd == 3"));
        }
        let (field, field_place) = self.word();
        let (operator, operator_place) = self.operator()?;
        let (literal, literal_place) = self.literal()?;
        Ok(Comparison {
            field,
            operator,
            literal,
            places: [field_place, operator_place, literal_place],
        })
    }

    fn operator(&mut self) -> Result<(Operator, Range<usize>), Mistake> {
        use Operator::*;
        let all = [
            ("==", Equal),
            ("!=", NotEqual),
            ("<=", AtMost),
            (">=", AtLeast),
            ("<", Less),
            (">", Greater),
            ("&", SharesBits),
            ("~", Matches),
        ];
        let found = if self.rest().starts_with("&&") {
            None
        } else {
            all.into_iter().find(|(token, _)| self.eat(token))
        };
        let (token, operator) =
            found.ok_or_else(|| self.mistake("expected one of == != < <= > >= & ~"))?;
        Ok((operator, self.at - token.len()..self.at))
    }

    fn literal(&mut self) -> Result<(Literal<'a>, Range<usize>), Mistake> {
        let (rest, start) = (self.rest(), self.at);
        if let Some(quote) = rest.chars().next().filter(|first| "\"'".contains(*first)) {
            let (text, _) = rest[1..]
                .split_once(quote)
                .ok_or_else(|| self.mistake("this quote is not closed"))?;
            if text.len() > LONGEST_STRING {
                return Err(self.mistake(format!(
                    "the string is longer than the limit of {LONGEST_STRING} bytes"
                )));
            }
            self.at += text.len() + 2;
            return Ok((Literal::Text(text), start..self.at));
        }
        let (word, place) = self.word();
        let (sign, digits) = word.strip_prefix('-').map_or((1, word), |digits| (-1, digits));
        let (radix, digits) = match digits.as_bytes() {
            [b'0', b'x' | b'X', ..] => (16, &digits[2..]),
            [b'0', ..] => (8, digits),
            _ => (10, digits),
        };
        match u64::from_str_radix(digits, radix) {
            Ok(number) => Ok((Literal::Number(sign * i128::from(number)), place)),
            Err(_) => Err(Mistake {
                place,
                message: "expected a number of at most 64 bits, or a string in quotes".into(),
            }),
        }
    }
}
