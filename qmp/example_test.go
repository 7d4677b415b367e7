package qmp_test

import (
	"context"
	"fmt"
	"log"

	"github.com/qrdma/qrdma-proxy/qmp"
)

// The two QEMUs here are stand-ins, whose migration completes at once.
func Example() {
	from, to := startQEMU("running"), startQEMU("inmigrate")
	defer from.exit()
	defer to.exit()
	from.on("migrate", func(*fakeQEMU, object) (any, error) {
		from.become("postmigrate", "completed")
		to.with(func() { to.become("paused", "completed") })
		return object{}, nil
	})

	if err := migrate(context.Background(), from.socket, to.socket, "unix:/run/incoming.sock"); err != nil {
		log.Fatal(err)
	}
	to.with(func() { fmt.Println("the destination is", to.state, "and was told:", to.actions) })
	// Output:
	// switchover: true
	// the destination is running and was told: [stop migrate-incoming cont]
}

func migrate(ctx context.Context, sourceSocket, destinationSocket, uri string) error {
	source, err := qmp.Dial(ctx, sourceSocket)
	if err != nil {
		return err
	}
	defer source.Close()
	destination, err := qmp.Dial(ctx, destinationSocket)
	if err != nil {
		return err
	}
	defer destination.Close()

	out, err := source.Outgoing(ctx)
	if err != nil {
		return err
	}
	in, err := destination.Incoming(ctx)
	if err != nil {
		return err
	}
	settings, err := out.Configure(ctx, qmp.Wishes{Channels: 4, ReturnPath: true})
	if err == nil {
		err = in.Listen(ctx, settings, uri)
	}
	if err == nil {
		err = out.Start(ctx, uri)
	}
	if err == nil {
		err = out.Follow(ctx, func(p qmp.Progress) { fmt.Println("switchover:", p.Switchover) })
	}
	if err == nil {
		err = in.Wait(ctx, nil)
	}
	if err != nil {
		// The destination is held, so the source may run on.
		_ = out.Undo(context.WithoutCancel(ctx), true)
		return err
	}
	return in.Resume(ctx)
}
