// Where a view asks for what a run no longer has, or has left something to a default.

export const NO_SELECTION = { name: "", row: "", step: "" };
export const ALL_STEPS = { first: "", last: "" };

/**
 * What to change in a view, now that the server has described its run: `changes`, perhaps a
 * `notice` for the user, and `isNewPlace` if Back should lead to the view before.
 *
 * `before` is the description that was shown last, if it is of the same run.
 */
export function correctionsFor(view, run, before, isFromAddress) {
  const own = correctAttempt(view, run, before, isFromAddress);
  const other = view.other ? correctOtherAttempt(view, run, before) : {};
  const changes = { ...own.changes, ...other.changes };
  const result = { changes, notice: [own.notice, other.notice].join(" ").trim(), isNewPlace: own.isNewPlace };
  const attempt = changes.attempt ?? view.attempt;
  if (attempt && Number(attempt) !== run.attempt) return result; // That one is asked for next.

  const kinds = Object.keys(run.kinds);
  const kind = kinds.includes(view.kind) ? view.kind : kinds[0];
  if (kind && kind !== view.kind) changes.kind = kind;
  if (kind && view.stat && !run.kinds[kind].includes(view.stat)) changes.stat = "";
  const isStepGone = view.step && (Number(view.step) < run.first || Number(view.step) > run.last);
  if (isStepGone) Object.assign(changes, NO_SELECTION);
  return result;
}

const isReplaced = (ids, idsBefore) => !ids.some((id) => idsBefore.includes(id));

function correctAttempt(view, run, before, isFromAddress) {
  const following = { attempt: "", latest: String(run.latest) };
  if (before && isReplaced(run.attemptIds, before.attemptIds)) {
    return { changes: following, notice: `${view.run} was deleted, and is being written anew.` };
  }
  if (view.attempt && !run.attempts[Number(view.attempt) - 1]) {
    return { changes: following, notice: `${view.run} has no attempt ${view.attempt}, so the latest is shown.` };
  }
  const latest = view.attempt ? "" : String(run.attempt);
  const changes = latest === view.latest ? {} : { latest };
  if (!view.latest || !changes.latest) return { changes };
  if (isFromAddress && run.attempts[Number(view.latest) - 1]) {
    const notice = `This view is of attempt ${view.latest}. Attempt ${latest} has written since.`;
    return { changes: { attempt: view.latest, latest: "" }, notice };
  }
  const { first_step: first } = run.attempts[run.attempt - 1];
  const notice = `Attempt ${latest} is now shown${first == null ? "" : `, which begins at step ${first}`}.`;
  return { changes, notice, isNewPlace: true };
}

/** The attempt that a run is compared with is always a fixed one. */
function correctOtherAttempt(view, run, before) {
  const usual = { otherAttempt: String(view.other === view.run ? attemptToCompare(run) : run.otherAttempt) };
  const idsBefore = before?.other === view.other && view.other !== view.run ? before.otherAttemptIds : null;
  if (!view.otherAttempt) return { changes: usual };
  if (idsBefore && isReplaced(run.otherAttemptIds, idsBefore)) {
    return { changes: usual, notice: `${view.other} was deleted, and is being written anew.` };
  }
  if (!run.otherAttempts[Number(view.otherAttempt) - 1]) {
    return { changes: usual, notice: `${view.other} has no attempt ${view.otherAttempt} to compare with.` };
  }
  if (idsBefore && run.otherAttemptIds.length > idsBefore.length) {
    return { notice: `${view.other} has a new attempt. The comparison stays with attempt ${view.otherAttempt}.` };
  }
  return {};
}

/** The one that it resumes, or else its neighbour. */
function attemptToCompare({ attempt, attempts }) {
  return attempts[attempt - 1].resumes ?? (attempt > 1 ? attempt - 1 : attempts.length);
}
