//! Random JSON text, spelled in every way that the grammar allows.

use fastrand::Rng;

const KEYS: [&str; 7] = ["model", "bootstrap_room", "stream", "a", "", "é\"", "rid"];
const CHARACTERS: [char; 14] = ['a', 'u', ' ', '"', '\\', '\\', '/', '\n', '\u{8}', '\u{1}', 'é', '語', '🙂', '}'];

pub fn object(rng: &mut Rng, depth: u32) -> String {
    let field = |rng: &mut Rng| {
        let key = rng.choice(KEYS).unwrap();
        format!("{}{}{}:{}", space(rng), string(rng, key), space(rng), value(rng, depth + 1))
    };
    let fields: Vec<_> = (0..rng.usize(..7)).map(|_| field(rng)).collect();
    format!("{{{}{}}}", fields.join(","), space(rng))
}

fn value(rng: &mut Rng, depth: u32) -> String {
    let value = match rng.u8(..if depth < 3 { 7 } else { 4 }) {
        0 => {
            rng.choice(["true", "false", "null", "0", "-0", "1.5e+3", "-12E-2", "18446744073709551615"]).unwrap().into()
        }
        1 => rng.i32(..).to_string(),
        2 | 3 => {
            let text = text(rng, 150);
            string(rng, &text)
        }
        4 => {
            let separator = rng.choice([",", ", ", " ,"]).unwrap();
            format!(
                "[{}]",
                Vec::from_iter((0..rng.usize(..60)).map(|_| (rng.u32(..) >> rng.u32(..32)).to_string()))
                    .join(separator)
            )
        }
        5 => {
            format!("[{}{}]", Vec::from_iter((0..rng.usize(..4)).map(|_| value(rng, depth + 1))).join(","), space(rng))
        }
        _ => object(rng, depth),
    };
    format!("{}{value}{}", space(rng), space(rng))
}

pub fn text(rng: &mut Rng, longest: usize) -> String {
    (0..rng.usize(..longest)).map(|_| rng.choice(CHARACTERS).unwrap()).collect()
}

/// Each character plain or escaped, at random. Control characters take their short form, as in every encoder.
pub fn string(rng: &mut Rng, text: &str) -> String {
    let spell = |c: char| match c {
        '/' if rng.bool() => "\\/".into(),
        _ if c >= ' ' && !matches!(c, '"' | '\\') && rng.u8(..6) == 0 => {
            let unit = |unit: &mut u16| if rng.bool() { format!("\\u{unit:04x}") } else { format!("\\u{unit:04X}") };
            c.encode_utf16(&mut [0; 2]).iter_mut().map(unit).collect()
        }
        _ => {
            let quoted = serde_json::to_string(&c).unwrap();
            quoted[1..quoted.len() - 1].to_owned()
        }
    };
    format!("\"{}\"", text.chars().map(spell).collect::<String>())
}

fn space(rng: &mut Rng) -> &'static str {
    rng.choice(["", "", "", " ", "\r\n\t"]).unwrap()
}

/// Changes, adds or removes a byte or two.
pub fn damage(rng: &mut Rng, text: &str) -> Vec<u8> {
    let mut bytes = text.as_bytes().to_vec();
    for _ in 0..rng.u8(1..3) {
        let (at, byte) = (rng.usize(..bytes.len()), rng.choice(*b"\"\\,:{}[]0 u.e-x\n\0\xff").unwrap());
        match rng.u8(..3) {
            0 => bytes[at] = byte,
            1 => bytes.insert(at, byte),
            _ => _ = bytes.remove(at),
        }
    }
    bytes
}
