// Which of the server's models a panel offers, as `<option>`s.

const DEFAULT_DECIDER = "jev-latest";

export const ofKind =
  (...kinds) =>
  (listing) =>
    listing.data.filter(({ kind }) => kinds.includes(kind)).map(({ id }) => new Option(id, id));

/** Whether a model can decide doesn't follow from its kind, so the listing names those that can. */
export function deciders(listing) {
  const names = listing.models.map(({ name }) => name);
  const others = names.filter((name) => name !== DEFAULT_DECIDER);
  const options = others.map((name) => new Option(name, name));
  return names.length ? [new Option("The server's default", ""), ...options] : [];
}
