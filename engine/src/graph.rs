//! The plan of a job: its stages and the routes between them.

use std::fmt;
use std::sync::Arc;
use std::sync::atomic::AtomicUsize;

use crate::operator::{SinkOperator, SourceOperator};
use crate::{Context, Operator, Result, Share, Sink, Source};

/// A stage of a [`Graph`].
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct StageId(pub(crate) usize);

/// How packets get from one stage's actors to the next one's.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Route {
    /// Each actor sends to the actor of the same lane, or to the only one.
    Lane,
    /// Each actor is linked to all, and picks one for each packet with [`Outbox::send_to`](crate::Outbox::send_to).
    Shuffle,
    /// Each actor is linked to all, and they take sequence numbers in turn.
    Spread,
    /// All actors send to a single one, which takes packets as they come.
    Gather,
    /// All actors send to a single one, which takes packets in the order of their sequence numbers.
    Ordered,
}

impl fmt::Display for Route {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Route::Lane => "within each lane",
            Route::Shuffle => "all to all",
            Route::Spread => "to each lane in turn",
            Route::Gather => "all to one",
            Route::Ordered => "all to one, in order",
        })
    }
}

/// Where a stage's actors run.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Placement {
    /// One actor on each lane's thread. It must not block.
    Lanes,
    /// One actor for each lane, each on a thread of its own, where it may block.
    Threads,
    /// A single actor on the first lane's thread, for work that costs less than a switch of thread. It must not block.
    FirstLane,
    /// A single actor, on a thread of its own.
    Single,
    /// A single actor that may block without end, as on a full pipe. A failed job does not wait for it.
    Detached,
}

impl Placement {
    /// Whether its actors share the threads of the lanes.
    pub fn is_on_lanes(self) -> bool {
        matches!(self, Placement::Lanes | Placement::FirstLane)
    }
}

/// The name, place and inputs of a new stage.
#[derive(Clone, Debug)]
pub struct Stage {
    pub(crate) role: &'static str,
    pub(crate) detail: String,
    pub(crate) placement: Placement,
    pub(crate) inputs: Vec<(StageId, Route)>,
    pub(crate) is_brisk: bool,
}

impl Stage {
    /// A stage on the lanes. `role` is a word such as `map`, and `detail` says what it does in this job.
    pub fn new(role: &'static str, detail: impl Into<String>) -> Stage {
        Stage { role, detail: detail.into(), placement: Placement::Lanes, inputs: Vec::new(), is_brisk: false }
    }

    /// Moves it off the lanes.
    pub fn placed(mut self, placement: Placement) -> Stage {
        self.placement = placement;
        self
    }

    /// Keeps few rows on the links to and from it, so that they are still in the cache when they arrive. This suits a
    /// stage that all rows pass, and that does little with them.
    pub fn brisk(mut self) -> Stage {
        self.is_brisk = true;
        self
    }

    /// Adds an input. A stage feeds at most one other.
    pub fn after(mut self, input: StageId, route: Route) -> Stage {
        self.inputs.push((input, route));
        self
    }
}

/// A stage that is in no graph.
pub struct Loose(Stage, Vec<Box<dyn Operator>>);

impl Loose {
    /// The input that it had.
    pub fn input(&self) -> (StageId, Route) {
        self.0.inputs[0]
    }
}

/// The stages of one job. It prints as the actors and their links.
pub struct Graph {
    context: Context,
    total_weight: Arc<AtomicUsize>,
    pub(crate) stages: Vec<(Stage, Vec<Box<dyn Operator>>)>,
}

impl Graph {
    /// An empty graph.
    pub fn new(context: &Context) -> Graph {
        Graph { context: context.clone(), total_weight: Arc::default(), stages: Vec::new() }
    }

    /// The job that this is the plan of.
    pub fn context(&self) -> &Context {
        &self.context
    }

    /// Claims memory for the state of an actor on each lane. Claims share the budget in proportion to `weight`.
    pub fn share(&mut self, weight: usize) -> Share {
        Share::claim(self.context.memory(), weight, self.context.lanes(), &self.total_weight)
    }

    /// The number of actors in a stage.
    pub fn width(&self, stage: StageId) -> usize {
        self.stages[stage.0].1.len()
    }

    /// Adds a stage of operators, made by `make` from their lane's number.
    pub fn operator<O: Operator + 'static>(
        &mut self,
        stage: Stage,
        mut make: impl FnMut(usize) -> Result<O>,
    ) -> Result<StageId> {
        let width = match stage.placement {
            Placement::Lanes | Placement::Threads => self.context.lanes(),
            Placement::FirstLane | Placement::Single | Placement::Detached => 1,
        };
        let operators = (0..width).map(|lane| Ok(Box::new(make(lane)?) as Box<dyn Operator>)).collect::<Result<_>>()?;
        self.stages.push((stage, operators));
        Ok(StageId(self.stages.len() - 1))
    }

    /// Adds a stage of sources, made by `make` from their lane's number.
    pub fn source<S: Source + 'static>(
        &mut self,
        stage: Stage,
        mut make: impl FnMut(usize) -> Result<S>,
    ) -> Result<StageId> {
        self.operator(stage, |lane| Ok(SourceOperator(Box::new(make(lane)?))))
    }

    /// Adds a sink, which is always a single actor on a thread of its own.
    pub fn sink(&mut self, mut stage: Stage, sink: Box<dyn Sink>) {
        if stage.placement != Placement::Detached {
            stage.placement = Placement::Single;
        }
        self.stages.push((stage, vec![Box::new(SinkOperator(Some(sink)))]));
    }

    /// The role and the placement of each stage, and the routes of its inputs.
    pub fn outline(&self) -> impl Iterator<Item = (&'static str, Placement, Vec<Route>)> {
        let routes = |stage: &Stage| stage.inputs.iter().map(|(_, route)| *route).collect();
        self.stages.iter().map(move |(stage, _)| (stage.role, stage.placement, routes(stage)))
    }

    /// Takes away the last stage, if it has one input, so that it can be given another.
    pub fn detach_last(&mut self) -> Option<Loose> {
        self.stages.pop_if(|(stage, _)| stage.inputs.len() == 1).map(|(stage, operators)| Loose(stage, operators))
    }

    /// Adds a stage that was taken from this graph or another.
    pub fn attach(&mut self, Loose(stage, operators): Loose, input: StageId, route: Route) {
        self.stages.push((Stage { inputs: vec![(input, route)], ..stage }, operators));
    }

    /// The stage that `stage` feeds, and the route there.
    pub(crate) fn output_of(&self, stage: usize) -> Option<(usize, Route)> {
        self.stages.iter().enumerate().find_map(|(index, (next, _))| {
            next.inputs.iter().find(|(input, _)| input.0 == stage).map(|(_, route)| (index, *route))
        })
    }
}

impl fmt::Display for Graph {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        for (index, (stage, operators)) in self.stages.iter().enumerate() {
            let detail = crate::printable(&stage.detail);
            writeln!(f, "{:>2}. {:<11} x{:<3} {detail}", index + 1, stage.role, operators.len())?;
            if let Some((next, route)) = self.output_of(index) {
                writeln!(f, "      -> {}: {route}", next + 1)?;
            }
        }
        Ok(())
    }
}
