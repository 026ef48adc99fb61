// The views, in the order of their tabs.
//
// `make(app)` returns {title, element, refresh(state, signal), appliesTo(state)}. The open view is
// refreshed after every change of state. Without `appliesTo`, it is a view of training.

import { compareView } from "./compare.js";
import { diffView } from "./diff.js";
import { filesView } from "./files.js";
import { inferenceView } from "./inference.js";
import { overlapView } from "./overlap.js";
import { runsView } from "./runs.js";
import { searchView } from "./search.js";
import { sizeView } from "./size.js";
import { sweepView } from "./sweep.js";

export const VIEWS = {
  compare: compareView,
  overlap: overlapView,
  search: searchView,
  size: sizeView,
  sweep: sweepView,
  diff: diffView,
  inference: inferenceView,
  runs: runsView,
  files: filesView,
};
