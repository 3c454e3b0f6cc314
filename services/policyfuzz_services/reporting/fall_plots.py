"""The plot of how the walker falls."""

from matplotlib import colormaps

from policyfuzz_services.metrics.analysis import concepts
from policyfuzz_services.metrics.analysis.profile import Profile
from policyfuzz_services.reporting import canvas
from policyfuzz_services.reporting.canvas import Plot
from policyfuzz_services.reporting.phrases import counted


def concept_heatmaps(profile: Profile) -> Plot | None:
    if not profile.falls:
        return None
    figure = canvas.new_figure(0.6 + 2.0 * len(profile.falls))
    grid = figure.subplots(len(profile.falls), 2, sharex=True, sharey=True, squeeze=False)
    for row, letter, kind in zip(grid, "AB", profile.falls, strict=False):
        row[1].set_visible(len(kind.heatmaps) > 1)
        for axes, role, test in zip(row, ("typical", "a variant"), kind.heatmaps, strict=False):
            image = axes.imshow(
                kind.heatmaps[test],
                cmap=colormaps["YlGnBu"].with_extremes(bad=canvas.GREY),
                vmin=0,
                vmax=1,
                aspect="auto",
                interpolation="none",
                extent=(0.5 - concepts.STEPS, 0.5, len(concepts.CONCEPTS) - 0.5, -0.5),
            )
            axes.set_title(f"Cluster {letter} ({counted(kind.size, 'fall')}), {role}: test {test}")
            axes.set_yticks(range(len(concepts.CONCEPTS)), concepts.CONCEPTS)
    figure.supxlabel("Steps before the fall", fontsize=10)
    figure.colorbar(image, ax=grid, label="Strength", shrink=0.8)
    which = "the two clusters that differ most" if len(profile.falls) > 1 else "the only cluster"
    caption = (
        f"The last {concepts.STEPS} steps of falls in {profile.path.name}, from {which} under "
        "Output Diversity. The concepts are read from the observations, not from the policy. Grey "
        "is before the episode began."
    )
    return canvas.embed(figure, "How the walker falls", caption)
