package virt

import (
	"context"
	"errors"
	"net"
	"path/filepath"
	"slices"
	"strings"

	"github.com/digitalocean/go-libvirt"

	"github.com/qrdma/qrdma-proxy/rdmaproto"
)

// Supplies says what this host has of each need.
func (h Host) Supplies(ctx context.Context, needs []rdmaproto.Need) (supplies []rdmaproto.Supply, err error) {
	err = h.ask(ctx, func(l *libvirt.Libvirt) error {
		for _, need := range needs {
			supplies = append(supplies, h.supply(l, need))
		}
		return nil
	})
	return supplies, err
}

func (h Host) supply(l *libvirt.Libvirt, need rdmaproto.Need) rdmaproto.Supply {
	switch need.Kind {
	case rdmaproto.NeedFile:
		supply := h.fileSupply(need.Name)
		if supply.Missing {
			_, err := l.StoragePoolLookupByTargetPath(filepath.Dir(need.Name)) // it finds only an active one
			supply.Creatable = err == nil
		}
		return supply
	case rdmaproto.NeedVolume:
		return h.volumeSupply(l, need.Name)
	case rdmaproto.NeedNetwork:
		network, err := l.NetworkLookupByName(need.Name)
		if err != nil {
			return missingIf(err, libvirt.ErrNoNetwork)
		}
		active, err := l.NetworkIsActive(network)
		return rdmaproto.Supply{Missing: err == nil && active == 0}
	case rdmaproto.NeedInterface:
		all, err := net.Interfaces()
		return rdmaproto.Supply{Missing: err == nil && !slices.ContainsFunc(all, func(i net.Interface) bool { return i.Name == need.Name })}
	case rdmaproto.NeedFilter:
		_, err := l.NwfilterLookupByName(need.Name)
		return missingIf(err, libvirt.ErrNoNwfilter)
	case rdmaproto.NeedSecret:
		uuid, _ := parseUUID(need.Name)
		_, err := l.SecretLookupByUUID(uuid)
		return missingIf(err, libvirt.ErrNoSecret)
	}
	return rdmaproto.Supply{}
}

func (h Host) volumeSupply(l *libvirt.Libvirt, name string) rdmaproto.Supply {
	poolName, volumeName, _ := strings.Cut(name, "/")
	pool, err := l.StoragePoolLookupByName(poolName)
	if err != nil {
		return missingIf(err, libvirt.ErrNoStoragePool)
	}
	volume, err := l.StorageVolLookupByName(pool, volumeName)
	if err != nil { // a pool that is not active gives ErrOperationInvalid
		supply := missingIf(err, libvirt.ErrNoStorageVol, libvirt.ErrOperationInvalid)
		supply.Creatable = hasCode(err, libvirt.ErrNoStorageVol)
		return supply
	}
	if path, _ := l.StorageVolGetPath(volume); filepath.IsAbs(path) {
		return h.fileSupply(path)
	}
	return rdmaproto.Supply{Storage: rdmaproto.SharedStorage} // it is on the network, as in Ceph
}

func missingIf(err error, codes ...libvirt.ErrorNumber) rdmaproto.Supply {
	return rdmaproto.Supply{Missing: hasCode(err, codes...)}
}

func hasCode(err error, codes ...libvirt.ErrorNumber) bool {
	var failure libvirt.Error
	return errors.As(err, &failure) && slices.Contains(codes, libvirt.ErrorNumber(failure.Code))
}
