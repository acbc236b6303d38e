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
  const result = followAttempt(view, run, before, isFromAddress);
  const { changes } = result;
  if (changes.attempt) return result; // It is about to ask for another.

  if (view.other && !view.otherAttempt && run.otherAttempts.length) {
    changes.otherAttempt = String(view.other === view.run ? attemptToCompare(run) : run.otherAttempt);
  }
  const kinds = Object.keys(run.kinds);
  const kind = kinds.includes(view.kind) ? view.kind : kinds[0];
  if (kind && kind !== view.kind) changes.kind = kind;
  if (kind && view.stat && !run.kinds[kind].includes(view.stat)) changes.stat = "";
  const isStepGone = view.step && (Number(view.step) < run.first || Number(view.step) > run.last);
  if (isStepGone) Object.assign(changes, NO_SELECTION);
  return result;
}

function followAttempt(view, run, before, isFromAddress) {
  const latest = view.attempt ? "" : String(run.attempt);
  const changes = latest === view.latest ? {} : { latest };
  if (before && !run.attemptIds.some((id) => before.attemptIds.includes(id))) {
    return { changes, notice: `${view.run} was deleted, and is being written anew.` };
  }
  if (!view.latest || !changes.latest) return { changes };
  if (isFromAddress && Number(view.latest) <= run.attempts.length) {
    const notice = `This view is of attempt ${view.latest}. Attempt ${latest} has written since.`;
    return { changes: { attempt: view.latest, latest: "" }, notice };
  }
  const { first_step: first } = run.attempts[run.attempt - 1];
  const notice = `Attempt ${latest} is now shown${first == null ? "" : `, which begins at step ${first}`}.`;
  return { changes, notice, isNewPlace: true };
}

/** The one that it resumes, or else its neighbour. */
function attemptToCompare({ attempt, attempts }) {
  return attempts[attempt - 1].resumes ?? (attempt > 1 ? attempt - 1 : attempts.length);
}
