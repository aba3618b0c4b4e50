//! Finds comparisons of text with a number. Rhai makes them false without an error, so no trial run would show them.

use std::collections::BTreeMap;

use rhai::{AST, ASTNode, Expr, FnCallExpr, Position, Stmt};

const COMPARISONS: [&str; 6] = ["<", "<=", ">", ">=", "==", "!="];
/// The request's properties and methods that give text.
const TEXTS: [&str; 6] = ["header", "model", "path", "session", "tag", "tenant"];

#[derive(Clone, Copy, PartialEq)]
enum Type {
    Text,
    Number,
}

/// The type of each variable, if it has the same one wherever its name is given a value.
#[derive(Default)]
struct Variables(BTreeMap<String, Option<Type>>);

pub fn text_beside_numbers(ast: &AST) -> Vec<Position> {
    let mut variables = Variables::default();
    ast.walk(&mut |path| {
        match path.last() {
            Some(ASTNode::Stmt(Stmt::Var(declaration, ..))) => variables.note(&declaration.0.name, &declaration.1),
            Some(ASTNode::Stmt(Stmt::Assignment(assignment))) => {
                if let Expr::Variable(variable, ..) = &assignment.1.lhs {
                    variables.note(&variable.1, &assignment.1.rhs);
                }
            }
            _ => {}
        }
        true
    });
    let mut positions = Vec::new();
    ast.walk(&mut |path| {
        if let Some(ASTNode::Expr(Expr::FnCall(call, position)) | ASTNode::Stmt(Stmt::FnCall(call, position))) =
            path.last()
            && variables.is_mismatch(call)
        {
            positions.push(*position);
        }
        true
    });
    positions
}

impl Variables {
    fn note(&mut self, name: &str, value: &Expr) {
        let found = self.type_of(value);
        self.0.entry(name.into()).and_modify(|known| *known = found.filter(|_| *known == found)).or_insert(found);
    }

    fn is_mismatch(&self, call: &FnCallExpr) -> bool {
        let [left, right] = &call.args[..] else { return false };
        COMPARISONS.contains(&call.name.as_str())
            && self.type_of(left).zip(self.type_of(right)).is_some_and(|(a, b)| a != b)
    }

    fn type_of(&self, expression: &Expr) -> Option<Type> {
        match expression {
            Expr::IntegerConstant(..) | Expr::FloatConstant(..) => Some(Type::Number),
            Expr::Variable(variable, ..) => *self.0.get(variable.1.as_str())?,
            Expr::FnCall(call, _) if call.name == "param" => self.type_of(call.args.get(1)?),
            Expr::Coalesce(choices, _) => self.type_of(choices.first()?),
            Expr::Dot(dot, ..) if matches!(&dot.lhs, Expr::Variable(variable, ..) if variable.1 == "req") => {
                let name = match &dot.rhs {
                    Expr::Property(property, _) => &property.2,
                    Expr::MethodCall(call, _) => &call.name,
                    _ => return None,
                };
                let is_number = || super::facts::REQUEST_FACTS.iter().any(|fact| fact.name == name.as_str());
                if TEXTS.contains(&name.as_str()) { Some(Type::Text) } else { is_number().then_some(Type::Number) }
            }
            _ => None,
        }
    }
}
