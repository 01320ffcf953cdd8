// Each run and each family has a colour of its own, whatever is hidden or averaged.

const faded = (colour, share) => `color-mix(in srgb, ${colour} ${share}%, transparent)`;

function hue(index) {
  const palette = themed("series").split(/\s+/);
  return palette[index] ?? `oklch(${index % 2 ? 0.58 : 0.72} 0.14 ${(index * 137.5) % 360})`;
}

// Among several families, a seed is a shade of its family's colour. A lone family's seeds need more contrast.
function coloursOf(report, family) {
  const { runs } = report.families[family];
  if (runs.length === 1) return { family: hue(family), seeds: [hue(family)] };
  if (report.families.length === 1) return { family: themed("text"), seeds: runs.map((_, seed) => hue(seed)) };
  const shade = (_, seed) => {
    const place = (2 * seed + 1) / runs.length - 1 || 0.12; // from dark to light, and never the family's own
    return `color-mix(in oklab, ${hue(family)}, ${place < 0 ? `black ${-42 * place}` : `white ${58 * place}`}%)`;
  };
  return { family: hue(family), seeds: runs.map(shade) };
}
