//! The facts that tell one job from another.

/// What a fact is about, such as `--by`, and its value.
pub(super) type Fact = (String, String);

pub(super) struct Identity {
    /// Those of the checkpoint that is resumed.
    expected: Option<Vec<Fact>>,
    facts: Vec<Fact>,
}

impl Identity {
    pub fn new(expected: Option<Vec<Fact>>) -> Identity {
        Identity { expected, facts: Vec::new() }
    }

    pub fn facts(&self) -> Vec<Fact> {
        self.facts.clone()
    }

    /// Notes a fact. If the checkpoint lacks it, the error says how the two jobs differ.
    pub fn add(&mut self, what: &str, value: String) -> Result<(), String> {
        let fact = (what.to_string(), value);
        if self.expected.as_ref().is_some_and(|expected| !expected.contains(&fact)) {
            let theirs = self.missing().find(|(about, _)| about == what).map_or(format!("no {what}"), show);
            return Err(format!("it has {theirs}, and this job has {}", show(&fact)));
        }
        if !self.facts.contains(&fact) {
            self.facts.push(fact);
        }
        Ok(())
    }

    /// Fails if the checkpoint has a fact that was never added.
    pub fn check_complete(&self) -> Result<(), String> {
        self.missing().next().map_or(Ok(()), |fact| Err(format!("it has {}, and this job does not", show(fact))))
    }

    fn missing(&self) -> impl Iterator<Item = &Fact> {
        self.expected.iter().flatten().filter(|fact| !self.facts.contains(fact))
    }
}

fn show((what, value): &Fact) -> String {
    if value.is_empty() { what.clone() } else { format!("{what} '{value}'") }
}
