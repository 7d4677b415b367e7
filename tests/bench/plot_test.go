package bench

import (
	"fmt"
	"image/color"
	"slices"
	"strings"

	"gonum.org/v1/plot"
	"gonum.org/v1/plot/plotter"
	"gonum.org/v1/plot/vg"
	"gonum.org/v1/plot/vg/draw"
)

// plotComparisons draws each ratio as a bar, with a mark at its target. In an SVG, the
// labels would run into the bars wherever the font is missing.
func plotComparisons(path string, all []comparison) error {
	const rowHeight = 20
	p := plot.New()
	p.Title.Text = "The proxy's median divided by its peer's: shorter is better. RDMA is Soft-RoCE."
	var labels []string
	var targets plotter.XYs
	for y, c := range slices.Backward(all) {
		y = len(all) - 1 - y
		measure, _, _ := strings.Cut(string(c.metric), ",")
		labels = append(labels, fmt.Sprintf("%s: %s, beside %s", c.title, strings.Replace(measure, "QEMU", "QEMU's CPU", 1), c.peer))
		bar, err := plotter.NewBarChart(plotter.Values{c.ratio()}, rowHeight*0.6)
		if err != nil {
			return err
		}
		bar.Horizontal, bar.XMin, bar.LineStyle.Width, bar.Color = true, float64(y), 0, color.RGBA{70, 130, 180, 255}
		if c.missed() {
			bar.Color = color.RGBA{220, 120, 50, 255}
		}
		if p.Add(bar); c.limit != 0 {
			targets = append(targets, plotter.XY{X: c.limitAsRatio(), Y: float64(y)})
		}
	}
	marks, err := plotter.NewScatter(targets)
	if err != nil {
		return err
	}
	even, err := plotter.NewLine(plotter.XYs{{X: 1, Y: -0.5}, {X: 1, Y: float64(len(all)) - 0.5}})
	if err != nil {
		return err
	}
	marks.Shape, even.Dashes = draw.PyramidGlyph{}, []vg.Length{2, 2}
	p.Add(even, marks)
	p.Legend.Add("target", marks)
	p.Legend.Top = true
	p.NominalY(labels...)
	return p.Save(720, vg.Length(len(all)+3)*rowHeight, path)
}
