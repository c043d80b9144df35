// The only way that text gets into the page: as text, never as markup.

export const $ = (id) => document.getElementById(id);

/** Unchanged text is left alone, or a screen reader would read it out again. */
export function show(id, text) {
  if ($(id).textContent !== text) $(id).textContent = text;
}

/** Run `action`, and put its failure in the element `id`. */
export async function reporting(id, action) {
  show(id, "");
  try {
    await action();
  } catch (error) {
    show(id, error.message);
  }
}
