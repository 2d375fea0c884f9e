//! Gathers an import's warnings, so that ten thousand of one kind do not bury the rest.

use foldhash::HashMap;

const SUBJECTS_IN_A_LINE: usize = 3;
const LINES_OF_A_KIND: usize = 50;

#[derive(Default)]
pub struct Warnings {
    groups: Vec<Group>,
    positions: HashMap<String, usize>,
}

struct Group {
    problem: String,
    line_each: bool,
    subjects: Vec<String>,
    unnamed: usize,
}

impl Warnings {
    /// Everything with this problem shares one line.
    pub fn add(&mut self, problem: &str, subject: String) {
        self.record(problem, subject, false);
    }

    /// For entries that did not take effect: each gets its own line, up to a screenful.
    pub fn add_line(&mut self, problem: &str, subject: String) {
        self.record(problem, subject, true);
    }

    fn record(&mut self, problem: &str, subject: String, line_each: bool) {
        let position = *self.positions.entry(problem.into()).or_insert_with(|| {
            self.groups.push(Group { problem: problem.into(), line_each, subjects: Vec::new(), unnamed: 0 });
            self.groups.len() - 1
        });
        let group = &mut self.groups[position];
        if group.subjects.contains(&subject) {
            return;
        }
        if group.subjects.len() < if line_each { LINES_OF_A_KIND } else { SUBJECTS_IN_A_LINE } {
            group.subjects.push(subject);
        } else {
            group.unnamed += 1;
        }
    }

    pub fn into_lines(self) -> Vec<String> {
        let mut lines = Vec::new();
        for Group { problem, line_each, mut subjects, unnamed } in self.groups {
            if unnamed > 0 {
                subjects.push(format!("and {unnamed} more"));
            }
            if line_each {
                lines.extend(subjects.iter().map(|subject| format!("{problem}: {subject}")));
            } else {
                lines.push(format!("{problem}: {}", subjects.join(", ")));
            }
        }
        lines
    }
}
